"""Loading a causal language model and its tokenizer by hub name or folder."""

import json
import os
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal
from weakref import WeakKeyDictionary

import torch
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    RevisionNotFoundError,
)
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from selfcond.errors import SelfcondError, SelfcondWarning, check_choice
from selfcond.model.anatomy import Tokenizer, check_adapters, unwrap
from selfcond.model.memory import enough_memory
from selfcond.model.private_api import optional_file
from selfcond.model.tokens import can_chat, remember_tokenizer

Part = Literal["config", "tokenizer", "weights", "adapter"]
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "tekken.json")
_folders: WeakKeyDictionary[torch.nn.Module, Path] = WeakKeyDictionary()
NO_TOKENIZER = "it has no tokenizer.json; save its tokenizer there with tokenizer.save_pretrained"
NO_SAFETENSORS = "it has no safetensors weights, and pickled ones are never loaded; convert it first"
FIXES = {
    "config": "correct its config.json, or upgrade transformers",
    "tokenizer": "download or save the tokenizer's files again",
    "weights": "check that its config.json and generation_config.json are right for its weights",
    "adapter": "check its adapter_config.json, and that it was trained on this base model",
}


def load_model(
    name: str | os.PathLike[str],
    *,
    revision: str | None = None,
    device: str | None = None,
    dtype: str | None = None,
    device_map: str | None = None,
    trust_remote_code: bool = False,
) -> tuple[torch.nn.Module, Tokenizer]:
    """Load a causal language model's safetensors weights, and its tokenizer.

    Args:
        name: A Hugging Face name or a folder, of a model or of a PEFT adapter that names its base model.
        revision: A branch, tag or commit of a repository on the hub; by default its main branch.
        device: Such as "cpu" or "cuda:1"; by default CUDA if there is one.
        dtype: "fp32", "fp16", "bf16", or "auto" for the checkpoint's. By default fp32 on a CPU, else "auto".
        device_map: Such as "auto", to spread a large model over devices. Give no `device` with it.
        trust_remote_code: Whether to run code that comes with the model.

    Example:
        model, tokenizer = selfcond.load_model("openai-community/gpt2")
    """
    check_choice("dtype", dtype or "auto", ["auto", *DTYPES])
    if device_map and device:
        raise SelfcondError("a device and a device map were both given; give one")
    if device_map and find_spec("accelerate") is None:
        raise SelfcondError("a device map needs accelerate; install selfcond with the extra `large`")
    target = choose_device(device)
    dtype = dtype or ("fp32" if target.type == "cpu" else "auto")
    given = ModelFiles(os.path.expanduser(name), revision)
    if revision and os.path.isdir(given.name):
        message = f"{given.name} is a folder, which has no revisions, so revision {revision!r} has no effect"
        warnings.warn(message, SelfcondWarning, stacklevel=2)
    base, adapter = _base_and_adapter(given)
    with base.loading("config"):
        source: dict[str, Any] = {"revision": base.revision, "trust_remote_code": trust_remote_code}
        config = AutoConfig.from_pretrained(base.name, **source)
        config_file = base.find("config.json")
    if config_file is None:
        raise base.refusal("it has no config.json; give a folder written by save_pretrained")
    has_own_tokenizer = adapter and any(map(given.find, TOKENIZER_FILES))
    tokenizer = _load_tokenizer(
        given if has_own_tokenizer else base.at_commit_of(config_file), trust_remote_code
    )
    with base.loading("weights"):
        model, info = auto_class(config.model_type).from_pretrained(
            base.name,
            dtype=DTYPES.get(dtype, dtype),
            device_map=device_map,
            use_safetensors=True,  # The other checkpoint format is a pickle, which can run code.
            output_loading_info=True,
            **source,
        )
    _check_whole(base, info["missing_keys"], "causal language model")
    if adapter and base is not given:  # transformers has loaded an adapter that lies beside its base model.
        with given.loading("adapter"):
            info = model.load_adapter(str(adapter))
        if any("lora_magnitude_vector" in key for key in info.missing_keys):
            raise given.refusal(
                "it is a DoRA adapter, which transformers loads only in part; load it with PEFT and pass the "
                "PeftModel, or merge it with merge_and_unload and save the result"
            )
        _check_whole(given, info.missing_keys, "adapter")
        model.name_or_path = given.name
    check_adapters(unwrap(model))  # `unwrap` refuses an encoder.
    remember_tokenizer(model, tokenizer)
    _folders[model] = config_file.parent.absolute()
    with base.loading("weights"):
        return (model if device_map else model.to(target)), tokenizer


@dataclass(frozen=True)
class ModelFiles:
    """The files of a folder, or of one revision of a repository on the hub."""

    name: str
    revision: str | None = None
    needed_by: str | None = None  # The name of the adapter whose base model this is.

    def find(self, file: str) -> Path | None:
        """Return the file's local path, downloading it if necessary, or None if there is no such file."""
        found = optional_file(self.name, file, self.revision)
        return Path(found) if found else None

    def read_json(self, file: str) -> Any:
        path = self.find(file)
        return path and json.loads(path.read_text(encoding="utf-8"))

    def at_commit_of(self, found: Path) -> "ModelFiles":
        """Return the files of the same commit as `found`. The hub's cache names a folder by its commit."""
        return self if Path(self.name).is_dir() else replace(self, revision=found.parent.name)

    @contextmanager
    def loading(self, part: Part) -> Iterator[None]:
        """Turn any failure to load a part into one line that names the cause."""
        try:
            with enough_memory(
                f"the model {self.name!r}", "free some memory, raise its limit, or use --dtype bf16"
            ):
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
            return f"there is no such folder, and the hub did not serve {asked}; {fix}"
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


def loaded_from(model: torch.nn.Module) -> Path | None:
    """Return the folder, perhaps in the hub's cache, from which `load_model` read this model's config."""
    return _folders.get(model)


def _base_and_adapter(given: ModelFiles) -> tuple[ModelFiles, Path | None]:
    """Return the files of the base model, and the adapter's folder if `given` holds an adapter.

    transformers can do this too, but it would ask the base model's repository for the adapter's revision,
    drop the adapter where PEFT is missing, and load pickled weights.
    """
    with given.loading("config"):
        config_file = given.find("config.json")
    files = given.at_commit_of(config_file) if config_file else given
    with given.loading("adapter"):
        if (settings := files.read_json("adapter_config.json")) is None:
            return given, None
        if find_spec("peft") is None:
            raise given.refusal("it is an adapter, which needs PEFT; run `pip install peft`")
        if (weights := files.find("adapter_model.safetensors")) is None:
            raise given.refusal(NO_SAFETENSORS.replace("it has", "its adapter has"))
        if config_file and os.path.isdir(given.name):
            return given, weights.parent
        if not (name := settings.get("base_model_name_or_path")):
            raise given.refusal("it is an adapter; set base_model_name_or_path in its adapter_config.json")
    base = ModelFiles(os.path.expanduser(name), settings.get("revision"), needed_by=given.name)
    return base, weights.parent


def _load_tokenizer(files: ModelFiles, trust_remote_code: bool) -> Tokenizer:
    with files.loading("tokenizer"):
        tokenizer: Any = AutoTokenizer.from_pretrained(
            files.name, revision=files.revision, trust_remote_code=trust_remote_code
        )
        # Where the files are missing, transformers makes a tokenizer that has only special tokens.
        if not tokenizer.get_vocab().keys() - set(tokenizer.all_special_tokens):
            raise files.refusal(NO_TOKENIZER)
        # Older multimodal checkpoints keep the template in a file that only their processor reads.
        if not can_chat(tokenizer) and (legacy := files.read_json("chat_template.json")):
            tokenizer.chat_template = legacy["chat_template"]
    return tokenizer


def _check_whole(files: ModelFiles, missing: Collection[str], kind: str) -> None:
    """Refuse a checkpoint with missing weights, which transformers would fill with random numbers."""
    if missing:
        raise SelfcondError(
            f"{files.name!r} lacks {len(missing)} of its weights, such as {min(missing)}; use a whole {kind}"
        )


def auto_class(kind: str) -> Any:
    """A multimodal checkpoint is loaded whole, unless transformers can load its language model alone."""
    is_wrapped = (
        kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.keys() - MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys()
    )
    return AutoModelForImageTextToText if is_wrapped else AutoModelForCausalLM


def choose_device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise SelfcondError(f"device {name!r} is not available here; use cpu, or cuda with a GPU") from error
    return device
