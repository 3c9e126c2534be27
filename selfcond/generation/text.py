"""Between text and token ids: prompts, chat templates, stop tokens and continuations."""

from collections.abc import Mapping, Sequence

import torch
from jinja2 import TemplateError

from selfcond.errors import SelfcondError
from selfcond.generation.request import Request
from selfcond.model.anatomy import Tokenizer, unwrap

Prompt = str | Sequence[Mapping[str, str]]  # text, or chat messages with a role and content
CONTEXT_TOKENS = 4  # a character spans at most this many


def encode_prompt(tokenizer: Tokenizer, prompt: Prompt, chat: bool = False) -> list[int]:
    """With `chat`, text is one user message. Messages always go through the model's chat template."""
    is_chat = chat or not isinstance(prompt, str)
    text = _apply_template(tokenizer, prompt) if is_chat else prompt
    assert isinstance(text, str)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise SelfcondError("the prompt holds bytes that are not text; give it as valid Unicode") from None
    # A template writes its own BOS.
    ids = tokenizer(text, add_special_tokens=not is_chat, verbose=False)["input_ids"]
    if not text and not ids and tokenizer.bos_token_id is not None:
        return [tokenizer.bos_token_id]
    return list(ids)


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
            list(map(dict, messages)), add_generation_prompt=True, tokenize=False
        )
    except (TemplateError, TypeError) as error:
        raise SelfcondError(f"the model's chat template refuses these messages: {error}") from error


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


def continuation(tokenizer: Tokenizer, request: Request) -> str:
    """A request's text so far. A chat reply stands alone; any other text follows on from its prompt."""
    return decode_after(tokenizer, [] if request.chat else request.prompt, request.tokens)
