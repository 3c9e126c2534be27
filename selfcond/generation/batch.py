"""Rows on a model's own cache, moved on a token at a time as `model.generate` would move them."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from transformers import Cache, GenerationConfig, PreTrainedModel

from selfcond.model.anatomy import input_device
from selfcond.model.patching import patch


class Batch:
    """Shorter prompts are padded on the left, with their row's `fillers`. Use it in inference mode."""

    def __init__(
        self, model: PreTrainedModel, prompts: Sequence[Sequence[int]], fillers: Sequence[int] | None = None
    ) -> None:
        self._model: Any = model
        width, device = max(map(len, prompts)), input_device(model)
        self.padding = width - np.array([len(prompt) for prompt in prompts])
        fillers = fillers or [prompt[0] for prompt in prompts]
        rows = [[filler] * (width - len(p)) + list(p) for p, filler in zip(prompts, fillers, strict=True)]
        self.ids = torch.tensor(rows, device=device)
        mask = torch.from_numpy(np.arange(width) >= self.padding[:, None]).long().to(device)
        self._is_first = True
        with ExitStack() as stack:
            patch(stack, model, "generation_config", GenerationConfig())  # the sampler has its rules
            # It makes the cache and positions that this model needs, and hands them over unused.
            self._arguments: dict[str, Any] = cast(Any, model).generate(
                input_ids=self.ids, attention_mask=mask, max_new_tokens=1, custom_generate=_prepared
            )

    def logits(self) -> Tensor:
        """[rows, vocabulary], after the prompts or after the tokens last appended."""
        is_cached = not self._is_first and self._arguments.get("use_cache", True)
        inputs = self._model.prepare_inputs_for_generation(
            self.ids,
            next_sequence_length=1 if is_cached else None,
            is_first_iteration=self._is_first,
            **self._arguments,
        )
        output = self._model(**inputs, return_dict=True)
        self._arguments = self._model._update_model_kwargs_for_generation(output, self._arguments)
        self._is_first = False
        return output.logits[:, -1]

    def append(self, tokens: Tensor) -> None:
        self.ids = torch.cat([self.ids, tokens.to(self.ids.device)[:, None]], 1)

    def keep(self, rows: list[int]) -> None:
        """Drop the other rows, and their part of the cache."""
        kept = torch.tensor(rows, device=self.ids.device)
        for name, value in self._arguments.items():
            if isinstance(value, Cache):
                value.reorder_cache(cast(torch.LongTensor, kept))
            elif isinstance(value, Tensor) and value.ndim > 1 and value.shape[-2] == len(self.ids):
                self._arguments[name] = value.index_select(-2, kept)  # [..., rows, tokens]
        self.ids, self.padding = self.ids[kept], self.padding[rows]


def kept_in_layers(model: PreTrainedModel) -> list[tuple[torch.nn.Module, str, Tensor]]:
    """(layer, name, value) for each tensor that is no weight. A few models keep their rows' state there."""
    found = ((module, *named) for module in model.modules() for named in vars(module).items())
    return [entry for entry in found if isinstance(entry[2], Tensor) and entry[2].is_floating_point()]


def _prepared(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **rest: Any,
) -> dict[str, Any]:
    return rest
