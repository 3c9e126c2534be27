"""A checkpoint's model without loading its weights, which is enough to find its sites and identity."""

from collections.abc import Sequence
from typing import Any

import torch
from safetensors import safe_open
from transformers import AutoConfig
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from selfcond.errors import SelfcondError
from selfcond.model.loading import auto_class
from selfcond.model.probing import assume_token_sites


class Skeleton:
    """Holds a `model` that cannot run, whose matrices are memory-mapped views of the safetensors `files`.

    Matrices that the files lack, or hold in another shape, stay on the meta device.
    """

    def __init__(
        self,
        name: str,
        files: Sequence[str] = (),
        *,
        revision: str | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        try:
            config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=trust_remote_code)
            with torch.device("meta"):
                self.model: Any = auto_class(config.model_type).from_config(
                    config, trust_remote_code=trust_remote_code
                )
        except (OSError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise SelfcondError(
                f"transformers cannot make a causal language model of {name!r}: {cause}"
            ) from error
        assume_token_sites(self.model)
        self._stored: dict[str, str] = {}
        self._attach(files)

    def stored_name(self, path: str) -> str:
        """Return the path under which the checkpoint stores this module."""
        return self._stored.get(path, path)

    def _attach(self, files: Sequence[str]) -> None:
        weights = dict(self.model.named_parameters(remove_duplicate=False))
        renamings = [
            rule for rule in get_model_conversion_mapping(self.model) if isinstance(rule, WeightRenaming)
        ]
        for file in files:
            with safe_open(file, "pt") as tensors:
                for key in tensors.keys():  # noqa: SIM118
                    for rules in (renamings, []):
                        name = rename_source_key(key, rules, [], self.model.base_model_prefix, weights)[0]
                        if name in weights:
                            self._note(name, key)
                            shape = tuple(tensors.get_slice(key).get_shape())
                            if len(shape) == 2 and shape == weights[name].shape:
                                stored = torch.nn.Parameter(tensors.get_tensor(key), requires_grad=False)
                                torch.utils.swap_tensors(weights[name], stored)  # Tied weights stay tied.
                            break

    def _note(self, name: str, key: str) -> None:
        for levels in (1, 2):  # Note the weight's module and the module around it.
            self._stored.setdefault(name.rsplit(".", levels)[0], key.rsplit(".", levels)[0])
