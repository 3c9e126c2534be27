"""The exact key of a set of responses: the weights and settings that decide their values."""

import json
from collections.abc import Iterator
from typing import Any

import torch
import xxhash
from transformers import PreTrainedModel

from selfcond.model.findings import by_value, settings
from selfcond.model.identity import fingerprint
from selfcond.model.private_api import NAME_ATTRIBUTE, is_compile_wrapper, uncompiled_name
from selfcond.responses.recorder import Recorder
from selfcond.store.shard import VERSION

# These settings do not change what a layer computes.
_IGNORED_SETTINGS = {NAME_ATTRIBUTE, "architectures", "dtype", "transformers_version", "use_cache"}
_IGNORED_SETTINGS |= {"bos_token_id", "eos_token_id", "pad_token_id"}
# PEFT layers keep these attributes outside their state_dict.
_ADAPTER_STATE = ("active_adapters", "disable_adapters", "merged", "scaling")


def response_key(recorder: Recorder) -> str:
    """Return the key of the recorder's entry in a store. The weights are hashed on their own device."""
    modules = [
        [type(module).__name__, {k: v for k, v in vars(module).items() if type(v) is float}]
        for module in recorder.model.modules()
        if not is_compile_wrapper(module)
    ]
    digest = _hash_settings(recorder, version=VERSION, modules=modules)

    def tensors(value: Any) -> Iterator[torch.Tensor]:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, tuple | list):
            for item in value:
                yield from tensors(item)
        else:
            digest.update(repr(value).encode())

    weights = fingerprint(tensor for named in _named_state(recorder.model) for tensor in tensors(named))
    digest.update(weights)
    return digest.hexdigest()


def settings_digest(model: PreTrainedModel) -> str:
    """Return a digest of the config and of each layer's public attributes.

    `response_key` covers only the attributes that are Python floats, and changing it would orphan stored
    responses. So this digest goes into each shard's `Origin`.
    """
    config = {name: value for name, value in model.config.to_dict().items() if name not in _IGNORED_SETTINGS}
    layers = [
        {k: v for k, v in settings(module).items() if not k.startswith("_") and k != "gradient_checkpointing"}
        for module in model.modules()
        if not (isinstance(module, PreTrainedModel) or is_compile_wrapper(module))
    ]
    described = [{name: by_value(value) for name, value in config.items()}, layers]
    return xxhash.xxh3_128_hexdigest(json.dumps(described, sort_keys=True).encode())


def v1_key(recorder: Recorder) -> str:
    """Return the key in format 1, which copies every weight to the host. It must never change."""
    digest = _hash_settings(recorder, version=1)
    for name, value in _named_state(recorder.model):
        digest.update(name.encode())
        _hash_value(digest, value)
    return digest.hexdigest()


def _hash_settings(recorder: Recorder, **more: Any) -> xxhash.xxh3_128:
    model = recorder.model
    described = {
        **more,
        "class": type(model).__name__,
        "config": {k: v for k, v in model.config.to_dict().items() if k not in _IGNORED_SETTINGS},
        "adapters": [
            [getattr(module, name, None) for name in _ADAPTER_STATE]
            for module in model.modules()
            if hasattr(module, "base_layer")
        ],
        "dtype": recorder.dtype,
        "sites": [site.name for site in recorder.sites],
        "pool": recorder.pool,
    }
    return xxhash.xxh3_128(json.dumps(described, sort_keys=True, default=_jsonable).encode())


def _jsonable(value: Any) -> Any:
    return sorted(value) if isinstance(value, set) else str(value)


def _named_state(model: PreTrainedModel) -> Iterator[tuple[str, Any]]:
    for name, value in (dict(model.named_buffers()) | model.state_dict()).items():
        if isinstance(value, torch.Tensor) and value.is_meta:  # A device map has offloaded this weight.
            from accelerate.utils import align_module_device

            owner, _, attribute = name.rpartition(".")
            with align_module_device(module := model.get_submodule(owner), "cpu"):
                value = getattr(module, attribute)
        yield uncompiled_name(name), value


def _hash_value(digest: xxhash.xxh3_128, value: Any) -> None:
    if isinstance(value, tuple | list):
        for item in value:
            _hash_value(digest, item)
    elif not isinstance(value, torch.Tensor):
        digest.update(repr(value).encode())
    elif hasattr(value, "__tensor_flatten__"):  # This is a quantised tensor that is made of plain ones.
        _hash_value(digest, [getattr(value, name) for name in value.__tensor_flatten__()[0]])
    else:
        tensor = value.dequantize() if value.is_quantized else value.detach()
        digest.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        digest.update(tensor.cpu().reshape(-1).view(torch.uint8).numpy().data)
