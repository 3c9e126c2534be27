"""A model that is named but not yet loaded, so that bad input is refused before torch is imported."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    import torch

    from selfcond.model.anatomy import Tokenizer


@dataclass(frozen=True)
class Checkpoint:
    """The name and loading options of a model. A command loads it after checking its other arguments.

    Args:
        name, device, dtype, device_map, trust_remote_code, revision: As for `load_model`.

    Example:
        selfcond.Checkpoint("openai-community/gpt2", device="cpu")
    """

    name: str
    device: str | None = None
    dtype: str | None = None
    device_map: str | None = None
    trust_remote_code: bool = False
    revision: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", os.path.expanduser(self.name))

    def with_name(self, name: str) -> Self:
        """Return another model with the same options, but without this repository's revision."""
        return self if name == self.name else replace(self, name=name, revision=None)

    def load(self) -> tuple[torch.nn.Module, Tokenizer]:
        from selfcond.model.loading import load_model

        return load_model(**vars(self))
