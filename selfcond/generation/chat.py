"""From chat messages to token ids, through the tokenizer's template and the variables that it reads."""

from collections.abc import Mapping, Sequence
from inspect import signature
from typing import Any

from transformers import PreTrainedTokenizerBase

from selfcond.errors import SelfcondError, check_choice
from selfcond.io.reading import excerpt
from selfcond.model.anatomy import DEFAULT_CONTEXT, Tokenizer
from selfcond.model.chat_ids import Message, can_chat, encode_chat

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
        prompts = [apply_template(tokenizer, "Hi", _for_effort(own)) for own in (effort, *EFFORTS)]
    except SelfcondError:  # it refuses some; the real messages will show whether it refuses this one
        return True
    return any(prompt != prompts[0] for prompt in prompts)


def apply_template(
    tokenizer: Tokenizer, prompt: Any, variables: Variables, limit: int = DEFAULT_CONTEXT
) -> list[int]:
    """The token ids of one user's text, or of messages. The other arguments are as for `encode_chat`."""
    if not can_chat(tokenizer):
        raise SelfcondError(
            f"{tokenizer.name_or_path} has no chat template; use a plain prompt or a chat model"
        )
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    valid = isinstance(messages, Sequence) and all(isinstance(m, Mapping) and "role" in m for m in messages)
    if not valid or not messages:
        raise SelfcondError("a prompt is text, or a list of messages that each have a role and content")
    messages = list(map(_checked, messages))
    try:
        return encode_chat(tokenizer, messages, variables, limit)
    except SelfcondError:
        raise
    except Exception as error:  # a template is a program, and may raise anything
        reason = " ".join(str(error).split())
        raise SelfcondError(f"the model's chat template refuses these messages: {reason}") from error


def check_unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise SelfcondError("the prompt holds bytes that are not text; give it as valid Unicode") from None
    return text


def _checked(message: Any) -> Message:
    """The message, with a string or a list of text parts as its content."""
    content, what = message.get("content"), f"a message of the role {excerpt(message['role'])}"
    if content in (None, [], ()):
        if not message.get("tool_calls"):
            raise SelfcondError(f'{what} has no content; give its text under the key "content"')
        content = ""
    if isinstance(content, str):
        return {**message, "content": check_unicode(content)}
    parts = []
    for given in content if isinstance(content, list | tuple) else [content]:
        part = given if isinstance(given, Mapping) else {"type": "text", "text": given}
        if part.get("type") != "text" or not isinstance(part.get("text"), str):
            raise SelfcondError(f'{what} holds {excerpt(given)}; give text, or parts of the type "text"')
        parts.append({**part, "text": check_unicode(part["text"])})
    return {**message, "content": parts}
