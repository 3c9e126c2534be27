"""Whether the decode loop can serve a model, judged from its config and then by trying it."""

from contextlib import ExitStack
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from transformers import PreTrainedModel

from selfcond.generation.cache import IMPLEMENTATION, KVCache, Unservable
from selfcond.generation.forward import Chunk, Forward, pack
from selfcond.model.anatomy import embedding_weight, input_device, text_config
from selfcond.model.patching import inference, patch

TRIAL = [[3, 1, 4, 1, 5], [9, 2, 6, 5, 3]]
_passed: WeakKeyDictionary[PreTrainedModel, tuple[object, "Needs"]] = WeakKeyDictionary()


class Needs(NamedTuple):
    windows: list[int | None]  # per layer
    bytes_per_token: dict[torch.device, int]  # of cache


def use_loop_attention(stack: ExitStack, model: PreTrainedModel) -> None:
    patch(stack, text_config(model), "_attn_implementation_internal", IMPLEMENTATION)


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
    """Prefill two rows and decode a step: the logits must be the stock model's."""
    length = len(TRIAL[0])
    with ExitStack() as stack, inference(model):
        ids = torch.tensor(TRIAL, device=input_device(model))
        expected = model(input_ids=ids, use_cache=False, return_dict=True).logits[:, -1].float()
        use_loop_attention(stack, model)
        forward = Forward(model, KVCache(2 * length, windows))
        try:
            forward.logits(*pack([Chunk(row[:-1], 0, i * length) for i, row in enumerate(TRIAL)]))
            last = [Chunk(row[-1:], length - 1, i * length) for i, row in enumerate(TRIAL)]
            found = forward.logits(*pack(last)).float()
        except (AttributeError, IndexError, KeyError, TypeError, ValueError, RuntimeError) as error:
            raise Unservable(f"it fails on packed rows ({type(error).__name__}: {error})") from error
    if sorted(forward.layers_run) != list(range(len(windows))) or found.shape != expected.shape:
        raise Unservable("its layers do not each attend once, or it cannot keep chosen logits")
    found, expected = (logits.log_softmax(-1).clamp(min=-1e4) for logits in (found, expected))
    spread = (expected - expected.mean(-1, keepdim=True)).norm()
    tolerance = 0.01 if embedding_weight(model).dtype == torch.float32 else 0.15
    if (found - expected).norm() > tolerance * spread:
        raise Unservable("its logits on packed rows are not its own")
    return forward.cache.bytes_per_token()
