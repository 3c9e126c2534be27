"""A model that is named but not yet loaded, so that bad input is refused before torch is imported."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

    from selfcond.model.anatomy import Tokenizer


@dataclass(frozen=True)
class Checkpoint:
    """A model for a call to load once it has checked all else.

    Args:
        name, device, dtype, device_map, trust_remote_code: As for `load_model`.

    Example:
        selfcond.Checkpoint("openai-community/gpt2", device="cpu")
    """

    name: str
    device: str | None = None
    dtype: str | None = None
    device_map: str | None = None
    trust_remote_code: bool = False

    def load(self) -> tuple[torch.nn.Module, Tokenizer]:
        from selfcond.model.loading import load_model

        return load_model(**vars(self))
