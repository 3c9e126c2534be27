"""Whether the decode loop can serve a model, judged from its config and then by trying it."""

from contextlib import ExitStack
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from selfcond.generation.cache import IMPLEMENTATION, KVCache, Unservable
from selfcond.generation.forward import Chunk, Forward, pack
from selfcond.model.anatomy import embedding_weight, input_device, text_config
from selfcond.model.patching import inference, patch

TRIAL_LENGTH = 5
SWAP_TOLERANCE = 0.05
_passed: WeakKeyDictionary[PreTrainedModel, tuple[object, "Needs"]] = WeakKeyDictionary()


class Needs(NamedTuple):
    windows: list[int | None]  # per layer
    bytes_per_token: dict[torch.device, int]  # of cache


def use_loop_attention(stack: ExitStack, model: PreTrainedModel) -> None:
    patch(stack, text_config(model), "_attn_implementation_internal", IMPLEMENTATION)
    # This check reads the tokens back from the device, which would rule out CUDA graphs. Nothing is padded.
    patch(stack, model.base_model, "warn_if_padding_and_no_attention_mask", lambda *_: None)


def examine(model: PreTrainedModel, longest: int | None) -> Needs:
    """What the model needs of the cache, for rows of up to `longest` tokens. Raises Unservable."""
    config = text_config(model)
    if not model._supports_attention_backend:
        raise Unservable("its attention cannot be replaced")
    window = getattr(config, "sliding_window", None) or None
    kinds = getattr(config, "layer_types", None)
    if getattr(model, "_is_stateful", False) or set(kinds or ()) - {"full_attention", "sliding_attention"}:
        raise Unservable("it has layers other than full and sliding attention")
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # past that length, one row would change all rows' positions
        short = rope.get("original_max_position_embeddings", 0)
        if longest is None or longest > short:
            raise Unservable(f"its position encoding changes past {short} tokens")
    kinds = kinds or ["sliding_attention"] * config.num_hidden_layers
    windows = [window if kind == "sliding_attention" else None for kind in kinds]
    weight = embedding_weight(model)
    state = weight.dtype, weight.device, windows
    if model not in _passed or _passed[model][0] != state:
        _passed[model] = state, Needs(windows, _try_loop(model, windows))
    return _passed[model][1]


def _try_loop(model: PreTrainedModel, windows: list[int | None]) -> dict[torch.device, int]:
    """Prefill two rows and decode a step: the logits must be the stock model's, in either order of rows."""
    trial = _trial_tokens(model)
    forward = Forward(model, KVCache(trial.numel(), windows))

    def packed(rows: list[list[int]]) -> Tensor:
        bases = 0, TRIAL_LENGTH
        forward.logits(*pack([Chunk(row[:-1], 0, base) for row, base in zip(rows, bases, strict=True)]))
        last = [Chunk(row[-1:], TRIAL_LENGTH - 1, base) for row, base in zip(rows, bases, strict=True)]
        return forward.logits(*pack(last))

    with ExitStack() as stack, inference(model):
        expected = model(input_ids=trial.to(forward.device), use_cache=False, return_dict=True).logits[:, -1]
        use_loop_attention(stack, model)
        try:
            found, swapped = packed(trial.tolist()), packed(trial.flip(0).tolist()).flip(0)
        except (AttributeError, IndexError, KeyError, TypeError, ValueError, RuntimeError) as error:
            raise Unservable(f"it fails on packed rows ({type(error).__name__}: {error})") from error
    if sorted(forward.layers_run) != list(range(len(windows))) or found.shape != expected.shape:
        raise Unservable("its layers do not each attend once, or it cannot keep chosen logits")
    # Two right ways to compute in bf16 can lie 0.2 apart, so there the stock logits prove little. Swapping
    # the rows changes no shape, and so no rounding, but shows ignored positions and leaks between rows.
    loose = embedding_weight(model).dtype != torch.float32
    if _distance(found, expected) > (0.5 if loose else 0.01) or _distance(found, swapped) > SWAP_TOLERANCE:
        raise Unservable("its logits on packed rows are not its own")
    return forward.cache.bytes_per_token()


def keeps_rows_apart(model: Any) -> bool:
    """Whether the rows of a batch in `model.generate` ignore each other. transformers' RWKV mixes them."""

    def second_step(ids: Tensor) -> Tensor:
        config = GenerationConfig(max_new_tokens=2, output_logits=True, return_dict_in_generate=True)
        with ExitStack() as stack, inference(model):
            patch(stack, model, "generation_config", config)
            return model.generate(input_ids=ids, attention_mask=torch.ones_like(ids)).logits[1]

    trial = _trial_tokens(model).to(input_device(model))
    return _distance(second_step(trial), second_step(trial.flip(0)).flip(0)) <= SWAP_TOLERANCE


def _trial_tokens(model: PreTrainedModel) -> Tensor:
    # Ordinary tokens: the special ones at a vocabulary's ends give huge activations, which round badly.
    return (len(embedding_weight(model)) // 32 * (torch.arange(2 * TRIAL_LENGTH) + 1)).view(2, TRIAL_LENGTH)


def _distance(first: Tensor, second: Tensor) -> float:
    """0 for equal logits, and about 1 for those of unrelated texts."""
    first, second = (logits.float().log_softmax(-1).clamp(min=-1e4) for logits in (first, second))
    return float((first - second).norm() / (second - second.mean(-1, keepdim=True)).norm())
