"""Turns prompts and chat messages into token ids, and new tokens back into text."""

from collections.abc import Mapping, Sequence
from copy import copy
from functools import partial
from inspect import signature
from numbers import Integral
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from selfcond.errors import SelfcondError, check_choice
from selfcond.io.reading import excerpt, is_unicode
from selfcond.model.anatomy import DEFAULT_CONTEXT, Tokenizer, unwrap
from selfcond.model.tokens import Message, can_chat, encode_chat, encode_text, prefix_to_tokenise

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]  # text, token ids, or chat messages
Variables = Mapping[str, Any]

CONTEXT_TOKENS = 4  # One character spans at most this many tokens.
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
SWITCHES = ("enable_thinking", "thinking")  # the names by which templates turn reasoning on and off
# These names are arguments of `apply_chat_template` itself, and one of them would replace the template.
RESERVED = {"messages", *signature(PreTrainedTokenizerBase.apply_chat_template).parameters}


def template_variables(
    tokenizer: Tokenizer, given: Variables | None, reasoning_effort: str | None = None
) -> dict[str, Any]:
    """Return the variables for the chat template: those for `reasoning_effort`, updated with `given`."""
    given = {} if given is None else given
    if not (isinstance(given, Mapping) and all(isinstance(name, str) for name in given)):
        raise SelfcondError(f"chat_template_kwargs is {excerpt(given)}; give names with their values")
    if taken := RESERVED & given.keys():
        raise SelfcondError(f"{min(taken)!r} cannot be set in chat_template_kwargs; leave it out")
    if reasoning_effort is None:
        return dict(given)
    check_choice("reasoning_effort", reasoning_effort, EFFORTS)
    if reasoning_effort != "none" and can_chat(tokenizer) and not _uses_effort(tokenizer, reasoning_effort):
        raise SelfcondError("the model's chat template has no setting for reasoning; omit reasoning_effort")
    return _for_effort(reasoning_effort) | dict(given)


def without_thinking(tokenizer: Tokenizer) -> Tokenizer:
    """Return a tokenizer whose chats have reasoning turned off, if its template can do that."""
    off = _for_effort("none")
    try:
        if apply_template(tokenizer, "Hi", off) == apply_template(tokenizer, "Hi", {}):
            return tokenizer
    except SelfcondError:  # There is no template, or it refuses to turn reasoning off.
        return tokenizer
    own: Any = copy(tokenizer)
    own.apply_chat_template = partial(tokenizer.apply_chat_template, **off)
    return own


def is_without_thinking(tokenizer: Tokenizer) -> bool:
    """Whether `without_thinking` changed this tokenizer."""
    return isinstance(tokenizer.apply_chat_template, partial)


def _for_effort(effort: str) -> dict[str, Any]:
    return {"reasoning_effort": effort} | dict.fromkeys(SWITCHES, effort != "none")


def _uses_effort(tokenizer: Tokenizer, effort: str) -> bool:
    """Whether the chat template renders another prompt for any other reasoning effort."""
    try:
        prompts = [apply_template(tokenizer, "Hi", _for_effort(own)) for own in (effort, *EFFORTS)]
    # The template refuses some efforts. The real messages will show whether it refuses this one.
    except SelfcondError:
        return True
    return any(prompt != prompts[0] for prompt in prompts)


def apply_template(
    tokenizer: Tokenizer, prompt: Any, variables: Variables, limit: int = DEFAULT_CONTEXT
) -> list[int]:
    """Return the token ids of one user's text, or of messages. See `encode_chat` for the other arguments."""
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
    except Exception as error:  # A template is a program, and may raise anything.
        reason = " ".join(str(error).split())
        raise SelfcondError(f"the model's chat template refuses these messages: {reason}") from error


def check_system_role(tokenizer: Tokenizer, variables: Variables) -> None:
    """Refuse a chat template that rejects a system message, or that drops it silently."""
    user = {"role": "user", "content": "Hi"}
    apply_template(tokenizer, [user], variables)  # A failure here has another cause, which its error names.
    try:
        first, second = (
            apply_template(tokenizer, [{"role": "system", "content": text}, user], variables)
            for text in ("Be brief.", "Be kind.")
        )
        if first != second:
            return
    except SelfcondError:
        pass
    raise SelfcondError(
        f"the chat template of {tokenizer.name_or_path or 'this model'} has no system role; leave the system "
        "message out, and put its text at the start of the prompt"
    )


def check_unicode(text: str) -> str:
    if not is_unicode(text):
        raise SelfcondError("the prompt holds bytes that are not text; give it as valid Unicode")
    return text


def _checked(message: Any) -> Message:
    """Return the message with a string or a list of text parts as its content, or refuse it."""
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


def is_token_ids(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and all(isinstance(t, Integral) for t in prompt)


def encode_prompt(
    tokenizer: Tokenizer,
    prompt: Prompt,
    chat: bool = False,
    limit: int = DEFAULT_CONTEXT,
    variables: Variables | None = None,
) -> list[int]:
    """Return a prompt's token ids. Messages, and text if `chat` is set, go through the chat template.

    Of a prompt that is far longer than `limit` tokens, only enough is tokenized to show that it is too long.
    """
    if is_token_ids(prompt):
        return list(map(int, prompt))  # type: ignore[arg-type]
    if chat or not isinstance(prompt, str):
        return apply_template(tokenizer, prompt, variables or {}, limit)
    text = prefix_to_tokenise(tokenizer, check_unicode(prompt), limit)
    ids = encode_text(tokenizer, text)
    if not text and not ids and tokenizer.bos_token_id is not None:
        return [tokenizer.bos_token_id]
    return ids


def end_tokens(model: torch.nn.Module, tokenizer: Tokenizer) -> frozenset[int]:
    """Return the tokens with which the model ends a text or a chat turn."""
    named = getattr(getattr(unwrap(model), "generation_config", None), "eos_token_id", None)
    ids = [*(named if isinstance(named, list | tuple) else [named]), tokenizer.eos_token_id]
    return frozenset(token for token in ids if token is not None)


def decode_after(
    tokenizer: Tokenizer, before: Sequence[int], tokens: Sequence[int], specials: bool = False
) -> str:
    """Return the text that `tokens` add to `before`. Decoded alone, they could lose a leading space."""

    def decode(ids: Sequence[int]) -> str:
        return str(
            tokenizer.decode(list(ids), skip_special_tokens=not specials, clean_up_tokenization_spaces=False)
        )

    # The context must start with a whole character: half of one spoils a whole run of byte tokens.
    for length in (*range(CONTEXT_TOKENS, 2 * CONTEXT_TOKENS), CONTEXT_TOKENS):
        context = before[-length:]
        if not (head := decode(context)).startswith("\ufffd") or len(before) <= CONTEXT_TOKENS:
            break
    whole = decode([*context, *tokens])
    return whole[len(head) :] if whole.startswith(head) else decode(tokens)
