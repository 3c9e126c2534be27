"""Whether the decode loop can serve a model, judged from its config and then by trying it."""

from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from selfcond.generation.forward import Forward
from selfcond.model.anatomy import embedding_weight, text_config
from selfcond.model.attention import IMPLEMENTATION
from selfcond.model.patching import inference, patch
from selfcond.model.reach import MODEL_ERRORS, Unservable, use_attention
from selfcond.model.runner import Runner
from selfcond.model.steps import Chunk, KVCache

TRIAL_LENGTH = 5
SWAP_TOLERANCE = 0.05


class Needs(NamedTuple):
    bytes_per_token: dict[torch.device, int]  # of cache


def examine(runner: Runner, longest: int | None) -> Needs:
    """What the model needs of the cache, for rows of up to `longest` tokens. Raises Unservable."""
    rope = getattr(text_config(runner.model), "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # past that length, one row would change all rows' positions
        short = rope.get("original_max_position_embeddings", 0)
        if longest is None or longest > short:
            raise Unservable(f"its position encoding changes past {short} tokens")
    if (key := ("needs", bool(runner.lean.blocks))) not in runner.findings:
        runner.findings[key] = _try_loop(runner)
    return runner.findings[key]


def _try_loop(runner: Runner) -> Needs:
    """Prefill two rows and decode a step: the logits must be the stock model's, in either order of rows."""
    model, trial = runner.model, _trial_tokens(runner.model)
    forward = Forward(model, KVCache(trial.numel(), runner.reaches, runner.tile), runner.lean)

    def packed(rows: list[list[int]]) -> Tensor:
        bases = 0, TRIAL_LENGTH
        forward.logits([Chunk(row[:-1], 0, base) for row, base in zip(rows, bases, strict=True)])
        last = [Chunk(row[-1:], TRIAL_LENGTH - 1, base) for row, base in zip(rows, bases, strict=True)]
        return forward.logits(last)

    expected = runner.logits(trial)[:, -1]
    with ExitStack() as stack, inference(model):
        use_attention(stack, model, IMPLEMENTATION)
        try:
            found, swapped = packed(trial.tolist()), packed(trial.flip(0).tolist()).flip(0)
        except MODEL_ERRORS as error:
            raise Unservable(f"it fails on packed rows ({type(error).__name__}: {error})") from error
    if forward.cache.layers.keys() != runner.reaches.keys() or found.shape != expected.shape:
        raise Unservable("its layers do not each attend once, or it cannot keep chosen logits")
    # Two right ways to compute in bf16 can lie 0.2 apart, so there the stock logits prove little. Swapping
    # the rows changes no shape, and so no rounding, but shows ignored positions and leaks between rows.
    loose = embedding_weight(model).dtype != torch.float32
    if _distance(found, expected) > (0.5 if loose else 0.01) or _distance(found, swapped) > SWAP_TOLERANCE:
        raise Unservable("its logits on packed rows are not its own")
    return Needs(forward.cache.bytes_per_token())


def keeps_rows_apart(runner: Runner) -> bool:
    """Whether the rows of a batch in `model.generate` ignore each other. transformers' RWKV mixes them."""
    model: Any = runner.model

    def second_step(ids: Tensor) -> Tensor:
        config = GenerationConfig(max_new_tokens=2, output_logits=True, return_dict_in_generate=True)
        with ExitStack() as stack, inference(model):
            patch(stack, model, "generation_config", config)
            return model.generate(input_ids=ids, attention_mask=torch.ones_like(ids)).logits[1]

    if "rows apart" not in runner.findings:
        trial = _trial_tokens(model).to(runner.device)
        distance = _distance(second_step(trial), second_step(trial.flip(0)).flip(0))
        runner.findings["rows apart"] = distance <= SWAP_TOLERANCE
    return runner.findings["rows apart"]


def _trial_tokens(model: PreTrainedModel) -> Tensor:
    # Ordinary tokens: the special ones at a vocabulary's ends give huge activations, which round badly.
    return (len(embedding_weight(model)) // 32 * (torch.arange(2 * TRIAL_LENGTH) + 1)).view(2, TRIAL_LENGTH)


def _distance(first: Tensor, second: Tensor) -> float:
    """0 for equal logits, and about 1 for those of unrelated texts."""
    first, second = (logits.float().log_softmax(-1).clamp(min=-1e4) for logits in (first, second))
    return float((first - second).norm() / (second - second.mean(-1, keepdim=True)).norm())
