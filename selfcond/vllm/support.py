"""The versions and features of vLLM that the plugin is tested with. With any other it does not start."""

from typing import Any

from selfcond.errors import SelfcondError
from selfcond.vllm.settings import FOLDER

TESTED = "0.36.0"


def check_version(version: str) -> None:
    if version.partition("+")[0] != TESTED:
        raise SelfcondError(
            f"selfcond is tested with vLLM {TESTED}, not {version}; install that version, or unset {FOLDER}"
        )


def check_features(config: Any, rust_frontend: bool) -> None:
    """`config` is a VllmConfig."""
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
