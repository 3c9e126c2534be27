"""From chat messages to token ids, through the tokenizer's template and the variables that it reads."""

from collections.abc import Mapping, Sequence
from inspect import signature
from typing import Any

from transformers import PreTrainedTokenizerBase

from selfcond.errors import SelfcondError, check_choice
from selfcond.io.reading import excerpt
from selfcond.model.anatomy import Tokenizer
from selfcond.model.chat_ids import can_chat, render_chat
from selfcond.model.tokens import worth_tokenising

Variables = Mapping[str, Any]
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
SWITCHES = ("enable_thinking", "thinking")  # the names by which templates turn reasoning on and off
# These would steer the call, not the template: one of them is a template of the caller's own.
RESERVED = {"messages", *signature(PreTrainedTokenizerBase.apply_chat_template).parameters}


def template_variables(
    tokenizer: Tokenizer, given: Variables | None, reasoning_effort: str | None = None
) -> dict[str, Any]:
    """`given`, checked, over the variables by which templates learn how much to reason."""
    given = {} if given is None else given
    if not (isinstance(given, Mapping) and all(isinstance(name, str) for name in given)):
        raise SelfcondError(f"chat_template_kwargs is {excerpt(given)}; give names with their values")
    if taken := RESERVED & given.keys():
        raise SelfcondError(f"{min(taken)!r} cannot be set in chat_template_kwargs; leave it out")
    if reasoning_effort is None:
        return dict(given)
    check_choice("reasoning_effort", reasoning_effort, EFFORTS)
    if reasoning_effort != "none" and can_chat(tokenizer) and not _heeds(tokenizer, reasoning_effort):
        raise SelfcondError("the model's chat template has no setting for reasoning; omit reasoning_effort")
    return _for_effort(reasoning_effort) | dict(given)


def _for_effort(effort: str) -> dict[str, Any]:
    return {"reasoning_effort": effort} | dict.fromkeys(SWITCHES, effort != "none")


def _heeds(tokenizer: Tokenizer, effort: str) -> bool:
    """Whether any effort gives another prompt than this one."""
    try:
        prompts = [apply_template(tokenizer, "Hi", _for_effort(own), 2) for own in (effort, *EFFORTS)]
    except SelfcondError:  # it refuses some; the real messages will show whether it refuses this one
        return True
    return any(prompt != prompts[0] for prompt in prompts)


def apply_template(tokenizer: Tokenizer, prompt: Any, variables: Variables, limit: int) -> str | list[int]:
    """The prompt for a reply to one user's text, or to messages."""
    if not can_chat(tokenizer):
        raise SelfcondError(
            f"{tokenizer.name_or_path} has no chat template; use a plain prompt or a chat model"
        )
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    valid = isinstance(messages, Sequence) and all(isinstance(m, Mapping) and "role" in m for m in messages)
    if not valid or not messages:
        raise SelfcondError("a prompt is text, or a list of messages that each have a role and content")
    messages = list(map(_with_text, messages))
    if not tokenizer.chat_template:  # it goes straight to ids
        messages = [m | {"content": worth_tokenising(tokenizer, m["content"], limit)} for m in messages]
    try:
        return render_chat(tokenizer, messages, True, variables)
    except Exception as error:  # a template is a program, and may raise anything
        reason = " ".join(str(error).split())
        raise SelfcondError(f"the model's chat template refuses these messages: {reason}") from error


def check_unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise SelfcondError("the prompt holds bytes that are not text; give it as valid Unicode") from None
    return text


def _with_text(message: Any) -> dict[str, Any]:
    """A template would print a list of parts as Python does, and missing content as nothing or as "None"."""
    content, what = message.get("content"), f"a message of the role {excerpt(message['role'])}"
    if content in (None, [], ()):
        if not message.get("tool_calls"):
            raise SelfcondError(f'{what} has no content; give its text under the key "content"')
        content = ""
    parts = content if isinstance(content, list | tuple) else [content]
    texts = [p.get("text") if isinstance(p, Mapping) and p.get("type") == "text" else p for p in parts]
    for text in texts:
        if not isinstance(text, str):
            raise SelfcondError(f'{what} holds {excerpt(text)}; give text, or parts of the type "text"')
    return {**message, "content": check_unicode("\n".join(texts))}  # type: ignore[arg-type]
