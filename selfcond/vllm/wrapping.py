"""Every class and function of vLLM that the plugin changes. The workers use vLLM's own extension hook."""

from dataclasses import asdict
from functools import cache
from importlib.metadata import version
from typing import Any

from vllm import envs
from vllm.engine.arg_utils import EngineArgs
from vllm.entrypoints.common.offline import OfflineInferenceMixin
from vllm.entrypoints.serve.engine.serving import BaseServing
from vllm.v1.core import block_pool, kv_cache_utils
from vllm.v1.engine.core import EngineCore
from vllm.v1.engine.llm_engine import LLMEngine

from selfcond.vllm import frontend, scheduler
from selfcond.vllm.methods import Method, wrap
from selfcond.vllm.settings import KEY, PluginSettings, check_features, experts_folder


@cache
def install() -> None:
    wrap(EngineArgs, "create_engine_config", _configure)
    wrap(BaseServing, "_check_model", frontend.check_body)
    wrap(LLMEngine, "add_request", frontend.check_offline)
    wrap(OfflineInferenceMixin, "_add_chat_requests", frontend.mark_offline_chat)
    # vLLM loads plugins inside the engine's __init__. This is its first call once the scheduler is made.
    wrap(EngineCore, "_initialize_effective_attention_block_size", scheduler.start)
    for module in (kv_cache_utils, block_pool):
        wrap(module, "generate_block_hash_extra_keys", scheduler.block_keys)


def _configure(create: Method, *args: Any, **kwargs: Any) -> Any:
    experts_folder()
    settings = PluginSettings.from_environment(version("selfcond"))
    config = create(*args, **kwargs)
    check_features(config, envs.VLLM_USE_RUST_FRONTEND is not False)
    config.additional_config = config.additional_config | {KEY: asdict(settings)}
    config.parallel_config.worker_extension_cls = "selfcond.vllm.worker.Extension"
    return config
