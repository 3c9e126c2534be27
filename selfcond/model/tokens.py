"""Tokenising texts and chats, and recognising a chat from its token ids."""

import re
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from itertools import takewhile
from typing import Any
from weakref import WeakKeyDictionary

from transformers import AutoTokenizer, PreTrainedModel

from selfcond.errors import TooLong
from selfcond.io.reading import excerpt
from selfcond.model.anatomy import DEFAULT_CONTEXT, Tokenizer

FIRST_GUESS, MOST = 8, 64  # characters in a token, on average over a text
MARGIN = 64  # tokens; a cut changes how the last few are split


def starts_with_bos(tokenizer: Tokenizer, text: str) -> bool:
    """Whether the text brings its own BOS token, as a rendered chat does. Some put a line break first."""
    if not tokenizer.bos_token or not text.lstrip().startswith(bos := str(tokenizer.bos_token)):
        return False
    # Some tokenizers, such as Mistral's own, read the name of a special token as ordinary text.
    return tokenizer.bos_token_id in tokenizer.encode(bos, add_special_tokens=False)


def encode_text(tokenizer: Tokenizer, text: str) -> list[int]:
    """The text's token ids. The tokenizer adds its special tokens unless the text starts with BOS."""
    adds = not starts_with_bos(tokenizer, text)
    return list(tokenizer(text, add_special_tokens=adds, verbose=False)["input_ids"])


def worth_tokenising(tokenizer: Tokenizer, text: str, limit: int) -> str:
    """`text`, or a start of it that already has more than `limit` tokens, the first `limit` as in `text`.

    A tokenizer needs about a hundred times a text's size in memory.
    """
    size = FIRST_GUESS * (limit + MARGIN)
    while size < len(text):
        if len(tokenizer(text[:size], verbose=False)["input_ids"]) > limit + MARGIN:
            return text[:size]
        if size >= MOST * (limit + MARGIN):
            raise TooLong(
                f"the text {excerpt(text[:80])} has {len(text):,} characters, far past the model's limit of "
                f"{limit:,} tokens; shorten it"
            )
        size *= 2
    return text


Message = Mapping[str, Any]  # Its content is a string, or a list of parts of the type "text".
QUESTIONS = ("Name a tree", "Is it 7?", "Count to 12")  # their ends tokenise differently
_tokenizers: WeakKeyDictionary[PreTrainedModel, Tokenizer | None] = WeakKeyDictionary()


def remember_tokenizer(model: PreTrainedModel, tokenizer: Tokenizer) -> None:
    _tokenizers[model] = tokenizer


def tokenizer_of(model: PreTrainedModel) -> Tokenizer | None:
    """The one that the model was last given with, or else the one saved beside it. Nothing is downloaded."""
    if model not in _tokenizers:
        _tokenizers[model] = _saved_tokenizer(str(model.name_or_path)) if model.name_or_path else None
    return _tokenizers[model]


def _saved_tokenizer(name: str) -> Any:
    try:
        return AutoTokenizer.from_pretrained(name, local_files_only=True, trust_remote_code=False)
    except Exception:  # there is none, or none that loads; the tokenizers library raises this very class
        return None


def can_chat(tokenizer: Tokenizer | None) -> bool:
    """Mistral's own tokenizers have their template in code."""
    backend = getattr(tokenizer, "backend", None)
    return bool(getattr(tokenizer, "chat_template", None)) or backend == "mistral_common"


def encode_chat(
    tokenizer: Any, messages: list[Message], variables: Mapping[str, Any], limit: int = DEFAULT_CONTEXT
) -> list[int]:
    """The ids that `apply_chat_template` gives. Of a chat far past `limit` tokens, only a start is read.

    Besides the template's own variables, `variables` may hold `continue_final_message` and
    `add_generation_prompt`. The second is true by default, unless the final message is continued.
    """
    variables = dict(variables)
    continues = variables.pop("continue_final_message", False)
    opens_reply = variables.pop("add_generation_prompt", not continues)
    ending = {"continue_final_message": continues, "add_generation_prompt": opens_reply}
    if not tokenizer.chat_template:
        return _encode_with_mistral(tokenizer, messages, variables.get("reasoning_effort"), ending, limit)
    messages = _in_readable_form(tokenizer, messages, variables)
    apply = partial(tokenizer.apply_chat_template, messages, **ending, **variables)
    text = apply(tokenize=False)
    if (start := worth_tokenising(tokenizer, text, limit)) != text:
        return list(tokenizer.encode(start, add_special_tokens=False, verbose=False))
    # Tokenising `text` would bypass `sanitize_control_tokens`, so transformers does both steps.
    return list(apply(return_dict=False, tokenizer_kwargs={"verbose": False}))


def _encode_with_mistral(
    tokenizer: Any, messages: list[Message], effort: str | None, ending: dict[str, Any], limit: int
) -> list[int]:
    # The older tokenizers never reason unasked, and they refuse to be told so.
    has_efforts = getattr(tokenizer.tokenizer.instruct_tokenizer.tokenizer, "model_settings_builder", None)
    asked = {"reasoning_effort": effort} if effort and (has_efforts or effort != "none") else {}
    messages = _with_texts(messages, lambda text: worth_tokenising(tokenizer, text, limit))
    return list(tokenizer.apply_chat_template(messages, return_dict=False, **ending, **asked))


def _in_readable_form(tokenizer: Any, messages: list[Message], variables: Mapping[str, Any]) -> list[Message]:
    """The messages as they were given, unless the template would then lose or garble their text.

    Some templates read only strings, and print a list of parts as Python does. Others read only parts,
    and drop a string. A trial with markers in place of the texts shows which form this template reads.
    """
    markers: list[str] = []

    def mark(text: str) -> str:
        markers.append(f"Marker{len(markers)}.")
        return markers[-1]

    marked = _with_texts(messages, mark)
    best, most = _as_given, -1
    for form in (_as_given, _as_string, _as_parts):
        try:
            text = tokenizer.apply_chat_template(list(map(form, marked)), tokenize=False, **variables)
        except Exception:  # A template is a program, and may raise anything.
            continue
        shown = 0 if "'text': 'Marker" in text else len(set(re.findall(r"Marker\d+\.", text)))
        if shown > most:
            best, most = form, shown
        if shown == len(markers):
            break
    return list(map(best, messages))


def _as_given(message: Message) -> Message:
    return message


def _as_string(message: Message) -> Message:
    return {**message, "content": "\n".join(part["text"] for part in _as_parts(message)["content"])}


def _as_parts(message: Message) -> Message:
    if isinstance(message["content"], str):
        return {**message, "content": [{"type": "text", "text": message["content"]}]}
    return message


def _with_texts(messages: list[Message], change: Callable[[str], str]) -> list[Message]:
    def changed(content: Any) -> Any:
        if isinstance(content, str):
            return change(content)
        return [{**part, "text": change(part["text"])} for part in content]

    return [{**message, "content": changed(message["content"])} for message in messages]


def reply_openings(tokenizer: Tokenizer | None) -> tuple[tuple[int, ...], ...]:
    """The ids between a user's words and the reply: in a finished turn, and in a prompt if it has more."""
    return _openings(tokenizer, str(tokenizer.chat_template)) if tokenizer and can_chat(tokenizer) else ()


@lru_cache(maxsize=4)
def _openings(tokenizer: Any, template: str) -> tuple[tuple[int, ...], ...]:
    def encode(*contents: str) -> list[int]:
        turns = zip(("user", "assistant"), contents, strict=False)
        messages: list[Message] = [{"role": role, "content": content} for role, content in turns]
        is_prompt = len(contents) == 1
        # Mistral's own tokenizers refuse a chat that ends with a finished reply.
        continues = not (is_prompt or tokenizer.chat_template)
        return encode_chat(
            tokenizer, messages, {"add_generation_prompt": is_prompt, "continue_final_message": continues}
        )

    def shared(lists: Any) -> int:
        return len(list(takewhile(lambda ids: len(set(ids)) == 1, zip(*lists, strict=False))))

    try:
        prompts, turn = [encode(question) for question in QUESTIONS], encode(QUESTIONS[0], "Oak")
    except Exception:  # it takes no plain conversation, and a template may raise anything
        return ()
    prompt = prompts[0]
    start = len(prompt) - shared([ids[::-1] for ids in prompts])
    found = prompt[start : shared([prompt, turn])], prompt[start:]
    # Mere white space, as some dialogue models' templates have, is in any text.
    return tuple(dict.fromkeys(tuple(ids) for ids in found if tokenizer.decode(ids).strip()))
