"""Between text and token ids: prompts, chat templates, stop tokens and continuations."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import torch

from selfcond.generation.chat import Variables, apply_template, check_unicode
from selfcond.model.anatomy import DEFAULT_CONTEXT, Tokenizer, unwrap
from selfcond.model.tokens import encode_text, worth_tokenising

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]  # text, token ids, or chat messages
CONTEXT_TOKENS = 4  # a character spans at most this many


def is_token_ids(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and all(isinstance(t, Integral) for t in prompt)


def encode_prompt(
    tokenizer: Tokenizer,
    prompt: Prompt,
    chat: bool = False,
    limit: int = DEFAULT_CONTEXT,
    variables: Variables | None = None,
) -> list[int]:
    """With `chat`, text is one user message. Messages always go through the template, with `variables`.

    Of a prompt far past `limit` tokens only a start is read, which is past it too.
    """
    if is_token_ids(prompt):
        return list(map(int, prompt))  # type: ignore[arg-type]
    if chat or not isinstance(prompt, str):
        return apply_template(tokenizer, prompt, variables or {}, limit)
    text = worth_tokenising(tokenizer, check_unicode(prompt), limit)
    ids = encode_text(tokenizer, text)
    if not text and not ids and tokenizer.bos_token_id is not None:
        return [tokenizer.bos_token_id]
    return ids


def end_tokens(model: torch.nn.Module, tokenizer: Tokenizer) -> frozenset[int]:
    """The tokens with which the model ends a text or a chat turn."""
    named = getattr(getattr(unwrap(model), "generation_config", None), "eos_token_id", None)
    ids = [*(named if isinstance(named, list | tuple) else [named]), tokenizer.eos_token_id]
    return frozenset(token for token in ids if token is not None)


def decode_after(
    tokenizer: Tokenizer, before: Sequence[int], tokens: Sequence[int], specials: bool = False
) -> str:
    """The text that `tokens` add to `before`. Decoded alone, some tokenizers would drop a leading space."""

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
