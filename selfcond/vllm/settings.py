"""What the operator sets in the environment, and the versions and features of vLLM that are supported."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from selfcond.errors import SelfcondError, check_choice, check_whole

FOLDER = "SELFCOND_EXPERTS"
KEY = "selfcond"  # This is our key in vLLM's additional_config.
TESTED = "0.36.0"


@dataclass(frozen=True)
class PluginSettings:
    """The settings travel in vLLM's config, which every worker gets and which keys the compile cache."""

    sites: str | None = None  # Globs over the sites to hook. None means all.
    units: int | None = None  # The room for forced units, summed over a batch's distinct conditions.
    any_model: bool = False
    version: str = ""  # This is selfcond's version, so that an upgrade compiles again.

    @classmethod
    def from_environment(cls, version: str) -> "PluginSettings":
        given = os.environ.get("SELFCOND_UNITS")
        units: Any = int(given) if given and given.isdecimal() else given or None
        if units is not None:
            check_whole("SELFCOND_UNITS", units, 1, 2**30)
        any_model = os.environ.get("SELFCOND_ANY_MODEL") or "0"
        check_choice("SELFCOND_ANY_MODEL", any_model, ("0", "1"))
        return cls(os.environ.get("SELFCOND_SITES") or None, units, any_model == "1", version)

    @classmethod
    def of(cls, config: Any) -> "PluginSettings":
        if KEY not in config.additional_config:
            raise SelfcondError(
                "this engine's config was made without selfcond's settings; make it with EngineArgs"
            )
        return cls(**config.additional_config[KEY])


def experts_folder() -> Path:
    given = os.environ[FOLDER]
    if not (given and (folder := Path(given).expanduser().absolute()).is_dir()):
        raise SelfcondError(
            f"{FOLDER} is {given!r}, which is not a folder; name the one that holds your tables"
        )
    return folder


def check_version(version: str) -> None:
    if version.partition("+")[0] != TESTED:
        raise SelfcondError(
            f"selfcond is tested with vLLM {TESTED}, not {version}; install that version, or unset {FOLDER}"
        )


def check_features(config: Any, rust_frontend: bool) -> None:
    """Refuse a VllmConfig that turns on a feature with which the plugin is not tested."""
    model, parallel = config.model_config, config.parallel_config
    context_ranks = parallel.prefill_context_parallel_size * parallel.decode_context_parallel_size
    executor = parallel.distributed_executor_backend
    untested = {
        "LoRA": config.lora_config,
        "speculative decoding": config.speculative_config,
        "a KV connector or KV offloading": config.kv_transfer_config,
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "data parallelism": parallel.data_parallel_size > 1,
        "context parallelism": context_ranks > 1,
        "sequence-parallel experts": parallel.use_sequence_parallel_moe,
        "micro-batching": parallel.use_ubatching,
        f"the {executor} executor": executor not in ("mp", "uni"),
        "a worker extension": parallel.worker_extension_cls,
        "fast prefill with shared keys and values": config.cache_config.kv_sharing_fast_prefill,
        "weight transfer": config.weight_transfer_config,
        "a decode backend or monokernel": config.additional_config.get("decode_backend"),
        "the Rust frontend": rust_frontend,
        "a pooling model": model.runner_type != "generate",
        "an encoder-decoder or diffusion model": model.is_encoder_decoder or model.is_diffusion,
    }
    if found := [name for name, is_on in untested.items() if is_on]:
        raise SelfcondError(
            f"selfcond is not tested with {' or '.join(found)} in vLLM; run without it, or unset {FOLDER}"
        )
