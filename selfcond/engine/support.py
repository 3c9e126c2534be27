"""Finding out, by trying a model, whether the decode loop can run it, and how to batch it if not."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from transformers import Cache, GenerationConfig, PreTrainedModel

from selfcond.engine.attention import MODEL_ERRORS, UnsupportedModel, use_our_attention
from selfcond.engine.forward import Forward
from selfcond.engine.runner import Runner
from selfcond.engine.step import Chunk
from selfcond.model.anatomy import embedding_weight, input_device, rope_switch
from selfcond.model.patching import inference, patch
from selfcond.model.private_api import next_generation_arguments


class PaddedBatch:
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
        self._arguments = next_generation_arguments(self._model, output, self._arguments)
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


TRIAL_LENGTH = 5
SWAP_TOLERANCE = 0.05
EXACT_TOLERANCE = {"cpu": 3e-4, "cuda": 3e-3}  # recurrent layers' GPU kernels multiply in TF32
UNPACKABLE = "it does not give its own results when several texts share one pass"


class Needs(NamedTuple):
    bytes_per_token: dict[torch.device, int]  # of cache


class Batching(NamedTuple):
    """What a model gets right on its own cache."""

    has_rows: bool = False  # the rows of a batch ignore each other, which RWKV's do not
    pads: bool = False  # padding on the left leaves no trace
    lets_go: bool = False  # a row can leave a batch, and two batches can take turns


def examine(runner: Runner) -> Needs:
    """What the model needs of the cache. Raises Unservable."""
    return runner.remember(("needs", bool(runner.lean.blocks)), lambda: _try_loop(runner))


def _try_loop(runner: Runner) -> Needs:
    """Prefill two rows and decode a step: the logits must be the stock model's, in either order of rows."""
    model, trial = runner.model, _trial_tokens(runner.model)
    forward = Forward(model, runner.new_cache(trial.numel()), runner.lean)

    def packed(rows: list[list[int]]) -> Tensor:
        bases = 0, TRIAL_LENGTH
        forward.logits([Chunk(row[:-1], 0, base) for row, base in zip(rows, bases, strict=True)])
        last = [Chunk(row[-1:], TRIAL_LENGTH - 1, base) for row, base in zip(rows, bases, strict=True)]
        return forward.logits(last)

    expected = runner.logits(trial)[:, -1]
    with ExitStack() as stack, inference(model):
        use_our_attention(stack, model, runner.attending)
        try:
            found, swapped = packed(trial.tolist()), packed(trial.flip(0).tolist()).flip(0)
        except MODEL_ERRORS as error:
            raise UnsupportedModel(UNPACKABLE) from error
    cache = forward.cache
    if cache.layers.keys() != cache.reaches.keys() - cache.borrowed.keys() or found.shape != expected.shape:
        raise UnsupportedModel(UNPACKABLE)
    # Two right ways to compute in bf16 can lie 0.2 apart, so there the stock logits prove little. Swapping
    # the rows changes no shape, and so no rounding, but shows ignored positions and leaks between rows.
    loose = embedding_weight(model).dtype != torch.float32
    if _distance(found, expected) > (0.5 if loose else 0.01) or _distance(found, swapped) > SWAP_TOLERANCE:
        raise UnsupportedModel(UNPACKABLE)
    return Needs(forward.cache.bytes_per_token())


def find_batching(runner: Runner, max_rows: int, longest: int | None) -> Batching:
    """For a model outside the decode loop, and rows of up to `longest` tokens."""
    switch = rope_switch(runner.model)
    if max_rows == 1 or (switch and (longest is None or longest > switch)):
        return Batching()
    # Foreign code may count positions in the batch, and it need not act during a trial.
    paddings = (False,) if runner.foreign_code else (True, False)
    ways = (Batching(True, pads, lets_go) for pads in paddings for lets_go in (True, False))
    return runner.remember("batching", lambda: next((w for w in ways if _try_batch(runner, w)), Batching()))


def _try_batch(runner: Runner, way: Batching) -> bool:
    """Two steps of a prompt alone, and twice over beside another, with different padding."""
    model, tokens = runner.model, _trial_tokens(runner.model).flatten().tolist()
    prompt, other = tokens[:2], tokens[2:] if way.pads else tokens[2:4]

    def second(batch: PaddedBatch, new: list[int]) -> Tensor:
        batch.append(torch.tensor(new))
        return batch.logits()

    with inference(model):
        try:
            single = PaddedBatch(model, [prompt])
            expected = [single.logits()]
            if not way.lets_go:
                expected.append(second(single, tokens[:1]))
            batch = PaddedBatch(model, [other, prompt, other[::-1], prompt], tokens[-4:])
            found = [batch.logits()[1::2]]
            new = [tokens[4], tokens[0], tokens[5], tokens[0]]
            if way.lets_go:
                if any(v.ndim > 1 and len(v) == len(new) for _, _, v in kept_in_layers(model)):
                    return False
                expected.append(second(single, tokens[:1]))
                batch.keep([1, 2, 3])
                found.append(second(batch, new[1:])[::2])
            else:
                found.append(second(batch, new)[1::2])
        except MODEL_ERRORS:
            return False
    alone, (one, two) = torch.cat(expected), torch.stack(found, 1)
    exact = embedding_weight(model).element_size() > 2
    # A bias makes masked padding non-zero again. Without one, only rounding can be under the loose bound.
    may_leak = way.pads and any(site.bias is not None for site in runner.layout.sites.values())
    twins = EXACT_TOLERANCE.get(runner.device.type, EXACT_TOLERANCE["cuda"]) if exact else SWAP_TOLERANCE
    return _distance(one, two) <= twins and _distance(one, alone) <= (twins if exact or may_leak else 0.3)


def _trial_tokens(model: PreTrainedModel) -> Tensor:
    # Ordinary tokens: the special ones at a vocabulary's ends give huge activations, which round badly.
    return (len(embedding_weight(model)) // 32 * (torch.arange(2 * TRIAL_LENGTH) + 1)).view(2, TRIAL_LENGTH)


def _distance(first: Tensor, second: Tensor) -> float:
    """0 for equal logits, and about 1 for those of unrelated texts."""
    first, second = (logits.float().log_softmax(-1).clamp(min=-1e4) for logits in (first, second))
    return float((first - second).norm() / (second - second.mean(-1, keepdim=True)).norm())
