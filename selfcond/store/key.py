"""The exact key of a set of responses: everything that decides their values, bar the sentence."""

import json
from collections.abc import Iterator
from typing import Any

import torch
import xxhash
from transformers import PreTrainedModel

from selfcond.responses.recorder import Recorder
from selfcond.store.shard import VERSION

# Settings that do not change what a layer computes.
IGNORED_SETTINGS = {"_name_or_path", "architectures", "dtype", "transformers_version", "use_cache"}
IGNORED_SETTINGS |= {"bos_token_id", "eos_token_id", "pad_token_id"}
# What PEFT layers keep outside their state_dict.
ADAPTER_STATE = ("active_adapters", "disable_adapters", "merged", "scaling")


def response_key(recorder: Recorder) -> str:
    model = recorder.model
    settings = {
        "version": VERSION,
        "class": type(model).__name__,
        "config": {k: v for k, v in model.config.to_dict().items() if k not in IGNORED_SETTINGS},
        "adapters": [
            [getattr(module, name, None) for name in ADAPTER_STATE]
            for module in model.modules()
            if hasattr(module, "base_layer")
        ],
        "dtype": recorder.dtype,
        "sites": [site.name for site in recorder.sites],
        "pool": recorder.pool,
    }
    digest = xxhash.xxh3_128(json.dumps(settings, sort_keys=True, default=_spell).encode())
    for name, value in _state(model):
        digest.update(name.replace("_orig_mod.", "").encode())
        _absorb(digest, value)
    return digest.hexdigest()


def _spell(value: Any) -> Any:
    return sorted(value) if isinstance(value, set) else str(value)


def _state(model: PreTrainedModel) -> Iterator[tuple[str, Any]]:
    for name, value in (dict(model.named_buffers()) | model.state_dict()).items():
        if isinstance(value, torch.Tensor) and value.is_meta:  # offloaded by a device map
            from accelerate.utils import align_module_device

            owner, _, attribute = name.rpartition(".")
            with align_module_device(module := model.get_submodule(owner), "cpu"):
                value = getattr(module, attribute)
        yield name, value


def _absorb(digest: xxhash.xxh3_128, value: Any) -> None:
    if isinstance(value, tuple | list):
        for item in value:
            _absorb(digest, item)
    elif not isinstance(value, torch.Tensor):
        digest.update(repr(value).encode())
    elif hasattr(value, "__tensor_flatten__"):  # a quantised tensor made of plain ones
        _absorb(digest, [getattr(value, name) for name in value.__tensor_flatten__()[0]])
    else:
        tensor = value.dequantize() if value.is_quantized else value.detach()
        digest.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        digest.update(tensor.cpu().reshape(-1).view(torch.uint8).numpy().data)
