"""Between text and token ids: prompts, chat templates, stop tokens and continuations."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import torch
from jinja2 import TemplateError

from selfcond.errors import SelfcondError
from selfcond.io.reading import excerpt
from selfcond.model.anatomy import DEFAULT_CONTEXT, Tokenizer, unwrap
from selfcond.model.tokens import worth_tokenising

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]  # text, token ids, or chat messages
CONTEXT_TOKENS = 4  # a character spans at most this many


def is_token_ids(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and all(isinstance(t, Integral) for t in prompt)


def encode_prompt(
    tokenizer: Tokenizer, prompt: Prompt, chat: bool = False, limit: int = DEFAULT_CONTEXT
) -> list[int]:
    """With `chat`, text is one user message. Messages always go through the model's chat template.

    Of a prompt far past `limit` tokens only a start is read, which is past it too.
    """
    if is_token_ids(prompt):
        return list(map(int, prompt))  # type: ignore[arg-type]
    is_chat = chat or not isinstance(prompt, str)
    text = _apply_template(tokenizer, prompt) if is_chat else prompt
    assert isinstance(text, str)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise SelfcondError("the prompt holds bytes that are not text; give it as valid Unicode") from None
    text = worth_tokenising(tokenizer, text, limit)
    own = list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
    if is_chat or own[:1] == [tokenizer.bos_token_id]:  # a template writes its own BOS, whoever rendered it
        return own
    ids = list(tokenizer(text, verbose=False)["input_ids"])
    if not text and not ids and tokenizer.bos_token_id is not None:
        return [tokenizer.bos_token_id]
    return ids


def _apply_template(tokenizer: Tokenizer, prompt: Prompt) -> object:
    if not tokenizer.chat_template:
        raise SelfcondError(
            f"{tokenizer.name_or_path} has no chat template; use a plain prompt or a chat model"
        )
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    valid = isinstance(messages, Sequence) and all(isinstance(m, Mapping) and "role" in m for m in messages)
    if not valid or not messages:
        raise SelfcondError("a prompt is text, or a list of messages that each have a role and content")
    try:
        return tokenizer.apply_chat_template(
            list(map(_with_text, messages)), add_generation_prompt=True, tokenize=False
        )
    except (TemplateError, TypeError) as error:
        raise SelfcondError(f"the model's chat template refuses these messages: {error}") from error


def _with_text(message: Any) -> dict[str, Any]:
    """A template would print a list of parts as Python does, and missing content as nothing or as "None"."""
    content, what = message.get("content"), f"a message of the role {excerpt(message['role'])}"
    if content is None:
        if not message.get("tool_calls"):
            raise SelfcondError(f'{what} has no content; give its text under the key "content"')
        content = ""
    parts = content if isinstance(content, list | tuple) else [content]
    texts = [p.get("text") if isinstance(p, Mapping) and p.get("type") == "text" else p for p in parts]
    for text in texts:
        if not isinstance(text, str):
            raise SelfcondError(f'{what} holds {excerpt(text)}; give text, or parts of the type "text"')
    return {**message, "content": "\n".join(texts)}  # type: ignore[arg-type]


def end_tokens(model: torch.nn.Module, tokenizer: Tokenizer) -> frozenset[int]:
    """The tokens with which the model ends a text or a chat turn."""
    named = getattr(getattr(unwrap(model), "generation_config", None), "eos_token_id", None)
    ids = [*(named if isinstance(named, list | tuple) else [named]), tokenizer.eos_token_id]
    return frozenset(token for token in ids if token is not None)


def decode_after(tokenizer: Tokenizer, before: Sequence[int], tokens: Sequence[int]) -> str:
    """The text that `tokens` add to `before`. Decoded alone, some tokenizers would drop a leading space."""

    def decode(ids: Sequence[int]) -> str:
        return str(tokenizer.decode(list(ids), skip_special_tokens=True, clean_up_tokenization_spaces=False))

    # The context must start with a whole character: half of one spoils a whole run of byte tokens.
    contexts = (before[-length:] for length in range(CONTEXT_TOKENS, 2 * CONTEXT_TOKENS))
    context = next(
        (ids for ids in contexts if not decode(ids).startswith("\ufffd")), before[-CONTEXT_TOKENS:]
    )
    head, whole = decode(context), decode([*context, *tokens])
    return whole[len(head) :] if whole.startswith(head) else decode(tokens)
