"""Finding a checkpoint's files, in its folder or on the hub, and saying why they do not load."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    RevisionNotFoundError,
)
from safetensors import SafetensorError
from transformers.utils import cached_file

from selfcond.errors import SelfcondError
from selfcond.model.memory import enough_memory

Part = Literal["config", "tokenizer", "weights", "adapter"]
NO_TOKENIZER = "it has no tokenizer.json; save its tokenizer there with tokenizer.save_pretrained"
NO_SAFETENSORS = "it has no safetensors weights, and pickled ones are never loaded; convert it first"
FIXES = {
    "config": "correct its config.json, or upgrade transformers",
    "tokenizer": "download or save the tokenizer's files again",
    "weights": "check that its config.json and generation_config.json are right for its weights",
    "adapter": "check its adapter_config.json, and that it was trained on this base model",
}


@dataclass(frozen=True)
class ModelFiles:
    """The files of a folder, or of one revision of a repository on the hub."""

    name: str
    revision: str | None = None
    needed_by: str | None = None  # the adapter whose base model this is

    def find(self, file: str) -> Path | None:
        """The file on this machine, downloaded if need be. It is None if the checkpoint has no such file."""
        found = cached_file(
            self.name,
            file,
            revision=self.revision,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
        )
        return Path(found) if found else None

    def read_json(self, file: str) -> Any:
        path = self.find(file)
        return path and json.loads(path.read_text(encoding="utf-8"))

    def at_commit_of(self, found: Path) -> "ModelFiles":
        """The files that belong with one already found. The hub's cache names a folder by its commit."""
        return self if Path(self.name).is_dir() else replace(self, revision=found.parent.name)

    @contextmanager
    def loading(self, part: Part) -> Iterator[None]:
        """Turn any failure to load a part into one line that names the cause."""
        try:
            with enough_memory(f"the model {self.name!r}", "free some, raise the limit, or use --dtype bf16"):
                yield
        except SelfcondError:
            raise
        except Exception as error:  # A bad file can raise anything, and tokenizers raises this very class.
            raise self.refusal(self._cause(part, error)) from error

    def refusal(self, cause: str) -> SelfcondError:
        role = f", the base model of the adapter {self.needed_by!r}" if self.needed_by else ""
        return SelfcondError(f"cannot load model {self.name!r}{role}: {cause}")

    def _cause(self, part: Part, error: Exception) -> str:
        text, chain, path = " ".join(str(error).split()), list(_chain(error)), Path(self.name)

        def came_from(*kinds: type) -> bool:
            return any(isinstance(link, kinds) for link in chain)

        if came_from(GatedRepoError):
            return "its repository is gated; ask for access on its hub page, then log in with `hf auth login`"
        if came_from(RevisionNotFoundError):
            return f"its repository has no revision {self.revision!r}; give a branch, a tag or a commit"
        if path.is_file():
            return "it is a file; give the model's folder"
        if part == "config" and path.is_dir() and not (path / "config.json").exists():
            return "the folder has no config.json; give a folder written by save_pretrained"
        if came_from(HfHubHTTPError, LocalEntryNotFoundError, HFValidationError):
            asked = f"revision {self.revision!r}" if self.revision else "it"
            fix = "check the name, your login and the network"
            return f"no such folder, and the hub did not serve {asked}; {fix}"
        if "Unrecognized configuration class" in text:
            return "it is not a causal language model; use one such as GPT-2 or Llama"
        if "instantiate the backend tokenizer" in text:
            return NO_TOKENIZER
        if came_from(SafetensorError, json.JSONDecodeError):
            return f"a file of its {part} is cut or damaged ({text}); download or save it again"
        if "trust_remote_code" in text:
            return "it runs code of its own; pass --trust-remote-code if you trust that code"
        if "model.safetensors" in text and isinstance(error, OSError):
            return NO_SAFETENSORS
        if "ignore_mismatched_sizes" in text:
            return f"its weights have other shapes than its config states; {FIXES[part]}"
        return f"its {part} did not load ({type(error).__name__}: {text[:300]}); {FIXES[part]}"


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
