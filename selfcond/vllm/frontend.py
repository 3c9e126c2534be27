"""Checks in vLLM's frontend, which alone can recognise a chat and refuse a request before it streams.

The engine admits every request again, so one that bypasses these checks is still steered or refused.
"""

import asyncio
import json
from copy import copy
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from vllm.entrypoints.openai.completion.protocol import CompletionRequest

from selfcond.vllm.admission import CHAT, CONDITION, Admission, scores_prompt
from selfcond.vllm.methods import Method
from selfcond.vllm.served import call_or_refuse, open_admission, refusal

_admissions: WeakKeyDictionary[Any, Admission] = WeakKeyDictionary()  # by engine


async def check_body(check_model: Method, serving: Any, body: Any) -> Any:
    """Check an HTTP request's condition. This wraps the check of the model name, which every route calls."""
    given = _take_condition(serving, body)
    if (error := await check_model(serving, body)) is not None or given is None:
        return error
    if "vllm_xargs" not in type(body).model_fields or getattr(body, "use_beam_search", False):
        raise refusal(
            "vLLM drops a condition in beam search and on this route; use plain chat or completions"
        )
    chat = not isinstance(body, CompletionRequest)
    body.vllm_xargs = (body.vllm_xargs or {}) | {CONDITION: given, CHAT: int(chat)}
    if engine := getattr(serving, "engine_client", None):
        if engine not in _admissions:
            async with vars(engine).setdefault("selfcond_opening", asyncio.Lock()):
                if engine not in _admissions:
                    reports = await engine.collective_rpc("selfcond_report")
                    _admissions[engine] = await asyncio.to_thread(open_admission, engine.vllm_config, reports)
        admission = _admissions[engine]
        check = partial(call_or_refuse, admission.admit, body.vllm_xargs, _scores_prompt(body, chat))
        if admission.knows(body.vllm_xargs):
            check()  # Going to a thread and back would take longer than the check.
        else:  # Reading a table or making a condition would hold up every stream on the event loop.
            await asyncio.to_thread(check)
    return None


def _scores_prompt(body: Any, chat: bool) -> bool:
    """Whether vLLM will ask for log-probabilities of the prompt's tokens, which `echo` can imply."""
    implied = getattr(body, "echo", False) and (body.top_logprobs if chat else body.logprobs) is not None
    return bool(implied) or getattr(body, "prompt_logprobs", None) is not None


def _take_condition(serving: Any, body: Any) -> object:
    """Return the request's condition, from `vllm_xargs`, a `condition` field or the model's name.

    `selfcond serve` accepts the last two, and vLLM would silently ignore the field.
    """
    extra, field = getattr(body, "vllm_xargs", None), getattr(body, CONDITION, None)
    given = [
        extra.get(CONDITION) if isinstance(extra, dict) else None,
        json.dumps(field) if isinstance(field, dict | list) else field,
    ]
    served, _, name = (body.model or "").rpartition(":")
    if served and serving.models.is_base_model(served) and not serving.models.is_base_model(body.model):
        body.model = served
        given.append(name)
    first, *others = [one for one in given if one is not None] or [None]
    if any(other != first for other in others):
        raise refusal("the request gives two conditions; give one condition, or a list of them in one field")
    return first


def check_offline(
    add: Method, engine: Any, request_id: str, prompt: Any, params: Any, *args: Any, **kwargs: Any
) -> Any:
    """Check an offline request, so that `LLM.generate` raises an error instead of returning an empty text."""
    arguments = getattr(params, "extra_args", None) or {}
    if arguments.get(CONDITION) is not None:
        if engine not in _admissions:
            _admissions[engine] = open_admission(engine.vllm_config, engine.collective_rpc("selfcond_report"))
        call_or_refuse(_admissions[engine].admit, arguments, scores_prompt(params))
    return add(engine, request_id, prompt, params, *args, **kwargs)


def mark_offline_chat(add: Method, llm: Any, messages: Any, params: Any, **kwargs: Any) -> Any:
    def marked(own: Any) -> Any:
        if CONDITION in (getattr(own, "extra_args", None) or {}):
            own = copy(own)
            own.extra_args = own.extra_args | {CHAT: 1}
        return own

    params = list(map(marked, params)) if isinstance(params, list | tuple) else marked(params)
    return add(llm, messages, params, **kwargs)
