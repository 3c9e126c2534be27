"""The part in vLLM's engine, which admits requests, keys cached blocks and sends conditions to workers."""

from collections.abc import Iterator
from copy import copy
from typing import Any

from vllm.logger import init_logger
from vllm.utils import length_from_prompt_token_ids_or_embeds

from selfcond.vllm.admission import CHAT, CONDITION, scores_prompt
from selfcond.vllm.condition_cache import SPANS, ConditionCache, block_key
from selfcond.vllm.methods import Method, wrap
from selfcond.vllm.served import call_or_refuse, open_admission, refusal

log = init_logger("vllm.selfcond")


def start(step: Method, core: Any) -> None:
    step(core)
    core.collective_rpc("selfcond_probe")
    SchedulerPlugin(core)


def block_keys(own_keys: Method, request: Any, begin: int, end: int, *args: Any) -> Any:
    """Add the condition to a block's hash keys. Blocks before the first forced position stay shared."""
    keys, next_input = own_keys(request, begin, end, *args)
    spans = (request.sampling_params.extra_args or {}).get(SPANS)
    if spans and (key := block_key(spans, end)):
        keys = (*(keys or ()), ("selfcond", key))
    return keys, next_input


class SchedulerPlugin:
    def __init__(self, core: Any) -> None:
        config, self.scheduler = core.vllm_config, core.scheduler
        self.admission = open_admission(config, core.collective_rpc("selfcond_report"))
        self.condition_cache = ConditionCache(self.admission.slots, self.admission.units)
        self._is_full = False  # Whether a request found no room in this step.
        wrap(core, "preprocess_add_request", self._admit)
        wrap(self.scheduler, "_handle_blocked_waiting_request", self._may_run)
        wrap(self.scheduler, "schedule", self._schedule)
        refused = self.admission.refused
        log.info(
            "selfcond: the probe passed; serving %s with room for %d units. Sites that cannot be forced: %s",
            self.admission.catalog.folder,
            self.admission.units,
            f"{len(refused)}, such as {min(refused)}, which {refused[min(refused)]}" if refused else "none",
        )

    def _admit(self, preprocess: Method, request: Any) -> Any:
        arguments = request.sampling_params.extra_args
        if not arguments:
            return preprocess(request)
        if SPANS in arguments:
            raise refusal(f"{SPANS} is set by the server itself; leave it out")
        if request.resumable and arguments.get(CONDITION) is not None:
            raise refusal("a condition cannot follow a prompt that is streamed in; send the whole prompt")
        condition = call_or_refuse(self.admission.admit, arguments, scores_prompt(request.sampling_params))
        if condition is None:
            return preprocess(request)
        length = length_from_prompt_token_ids_or_embeds(request.prompt_token_ids, request.prompt_embeds)
        spans, entries = call_or_refuse(self.admission.spans, condition, length, bool(arguments.get(CHAT)))
        if not spans:
            return preprocess(request)
        # The n samples of a prompt share their parameters.
        request.sampling_params = copy(request.sampling_params)
        request.sampling_params.extra_args = arguments | {SPANS: spans}
        request.block_hashes = None  # Hashes from the frontend do not cover the condition.
        scheduled, wave = preprocess(request)
        # The request keeps these entries to its end, even if the table is replaced.
        scheduled.selfcond = entries
        return scheduled, wave

    def _may_run(self, is_ready: Method, request: Any) -> bool:
        """Hold a request back until its condition fits. Later ones wait behind it, so it cannot starve."""
        ready = is_ready(request)
        if ready and (entries := getattr(request, "selfcond", None)):
            self._is_full = self._is_full or not self.condition_cache.hold(entries, self._running)
            return not self._is_full
        return ready

    def _running(self) -> Iterator[str]:
        return (digest for request in self.scheduler.running for digest in getattr(request, "selfcond", ()))

    def _schedule(self, schedule: Method, *args: Any, **kwargs: Any) -> Any:
        self._is_full = False
        step = schedule(*args, **kwargs)
        if step.scheduled_new_reqs:
            step.selfcond = self.condition_cache.take_changes()
        return step
