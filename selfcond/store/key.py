"""The exact key of a set of responses: the weights and settings that decide their values."""

import json
from collections.abc import Iterator
from typing import Any

import torch
import xxhash
from transformers import PreTrainedModel

from selfcond.model.findings import by_value, settings
from selfcond.model.identity import fingerprint
from selfcond.responses.recorder import Recorder
from selfcond.store.shard import VERSION

# Settings that do not change what a layer computes.
IGNORED_SETTINGS = {"_name_or_path", "architectures", "dtype", "transformers_version", "use_cache"}
IGNORED_SETTINGS |= {"bos_token_id", "eos_token_id", "pad_token_id"}
# What PEFT layers keep outside their state_dict.
ADAPTER_STATE = ("active_adapters", "disable_adapters", "merged", "scaling")


def response_key(recorder: Recorder) -> str:
    """The weights are read where they lie, at the speed of that memory."""
    modules = [
        [type(module).__name__, {k: v for k, v in vars(module).items() if type(v) is float}]
        for module in recorder.model.modules()
        if not hasattr(module, "_orig_mod")
    ]
    digest = _settings(recorder, version=VERSION, modules=modules)

    def tensors(value: Any) -> Iterator[torch.Tensor]:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, tuple | list):
            for item in value:
                yield from tensors(item)
        else:
            digest.update(repr(value).encode())

    weights = fingerprint(tensor for named in _state(recorder.model) for tensor in tensors(named))
    digest.update(weights)
    return digest.hexdigest()


def settings_digest(model: PreTrainedModel) -> str:
    """A digest of the config and of each layer's public attributes, by value.

    The key covers only the attributes that are Python floats, and it has to stay as it is.
    """
    config = {name: value for name, value in model.config.to_dict().items() if name not in IGNORED_SETTINGS}
    layers = [
        {k: v for k, v in settings(module).items() if not k.startswith("_") and k != "gradient_checkpointing"}
        for module in model.modules()
        if not (isinstance(module, PreTrainedModel) or hasattr(module, "_orig_mod"))
    ]
    described = [{name: by_value(value) for name, value in config.items()}, layers]
    return xxhash.xxh3_128_hexdigest(json.dumps(described, sort_keys=True).encode())


def first_key(recorder: Recorder) -> str:
    """The key in format 1, for which every weight comes to the host. It must never change."""
    digest = _settings(recorder, version=1)
    for name, value in _state(recorder.model):
        digest.update(name.encode())
        _absorb(digest, value)
    return digest.hexdigest()


def _settings(recorder: Recorder, **more: Any) -> xxhash.xxh3_128:
    model = recorder.model
    described = {
        **more,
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
    return xxhash.xxh3_128(json.dumps(described, sort_keys=True, default=_spell).encode())


def _spell(value: Any) -> Any:
    return sorted(value) if isinstance(value, set) else str(value)


def _state(model: PreTrainedModel) -> Iterator[tuple[str, Any]]:
    for name, value in (dict(model.named_buffers()) | model.state_dict()).items():
        if isinstance(value, torch.Tensor) and value.is_meta:  # offloaded by a device map
            from accelerate.utils import align_module_device

            owner, _, attribute = name.rpartition(".")
            with align_module_device(module := model.get_submodule(owner), "cpu"):
                value = getattr(module, attribute)
        yield name.replace("_orig_mod.", ""), value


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
