"""Tokenising texts and chats, and recognising a chat from its token ids."""

import re
from collections.abc import Callable, Mapping
from functools import cache, lru_cache, partial
from itertools import takewhile
from typing import Any
from weakref import WeakKeyDictionary

from transformers import AutoTokenizer, PreTrainedModel

from selfcond.errors import TooLong
from selfcond.io.reading import excerpt
from selfcond.model.anatomy import DEFAULT_CONTEXT, Tokenizer

FIRST_GUESS, MAX_CHARACTERS = 8, 64  # These are mean numbers of characters in a token.
MARGIN = 64  # This many extra tokens are read, since a cut changes how the last few are split.
Message = Mapping[str, Any]  # Its content is a string, or a list of parts of the type "text".
QUESTIONS = ("Name a tree", "Is it 7?", "Count to 12")  # Their ends are tokenised differently.
_tokenizers: WeakKeyDictionary[PreTrainedModel, Tokenizer | None] = WeakKeyDictionary()


def starts_with_bos(tokenizer: Tokenizer, text: str) -> bool:
    """Whether the text brings its own BOS token, as a rendered chat does. Some put a line break first."""
    if not tokenizer.bos_token or not text.lstrip().startswith(bos := str(tokenizer.bos_token)):
        return False
    # Some tokenizers, such as Mistral's own, read the name of a special token as ordinary text.
    return tokenizer.bos_token_id in tokenizer.encode(bos, add_special_tokens=False)


def encode_text(tokenizer: Tokenizer, text: str) -> list[int]:
    """Return the text's token ids. The tokenizer adds special tokens unless the text starts with BOS."""
    adds = not starts_with_bos(tokenizer, text)
    return list(tokenizer(text, add_special_tokens=adds, verbose=False)["input_ids"])


def prefix_to_tokenise(tokenizer: Tokenizer, text: str, limit: int) -> str:
    """Return `text`, or a prefix that has more than `limit` tokens and the same first `limit` tokens.

    A tokenizer needs about a hundred times a text's size in memory.
    """
    size = FIRST_GUESS * (limit + MARGIN)
    while size < len(text):
        if len(tokenizer(text[:size], verbose=False)["input_ids"]) > limit + MARGIN:
            return text[:size]
        if size >= MAX_CHARACTERS * (limit + MARGIN):
            raise TooLong(
                f"the text {excerpt(text[:80])} has {len(text):,} characters, far past the model's limit of "
                f"{limit:,} tokens; shorten it"
            )
        size *= 2
    return text


def remember_tokenizer(model: PreTrainedModel, tokenizer: Tokenizer) -> None:
    _tokenizers[model] = tokenizer


def tokenizer_of(model: PreTrainedModel) -> Tokenizer | None:
    """Return the tokenizer last used with the model, or the one saved beside it. Nothing is downloaded."""
    if model not in _tokenizers:
        _tokenizers[model] = _saved_tokenizer(str(model.name_or_path)) if model.name_or_path else None
    return _tokenizers[model]


def _saved_tokenizer(name: str) -> Any:
    try:
        return AutoTokenizer.from_pretrained(name, local_files_only=True, trust_remote_code=False)
    except Exception:  # No tokenizer loads. The tokenizers library raises this very class.
        return None


def can_chat(tokenizer: Tokenizer | None) -> bool:
    """Whether the tokenizer has a chat template. Mistral's own tokenizers have theirs in code."""
    backend = getattr(tokenizer, "backend", None)
    return bool(getattr(tokenizer, "chat_template", None)) or backend == "mistral_common"


def encode_chat(
    tokenizer: Any, messages: list[Message], variables: Mapping[str, Any], limit: int = DEFAULT_CONTEXT
) -> list[int]:
    """Return the ids from `apply_chat_template`. A chat far past `limit` tokens is read only in part.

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
    if (start := prefix_to_tokenise(tokenizer, text, limit)) != text:
        return list(tokenizer.encode(start, add_special_tokens=False, verbose=False))
    # Tokenising `text` would bypass `sanitize_control_tokens`, so transformers does both steps.
    return list(apply(return_dict=False, tokenizer_kwargs={"verbose": False}))


def _encode_with_mistral(
    tokenizer: Any, messages: list[Message], effort: str | None, ending: dict[str, Any], limit: int
) -> list[int]:
    # The older tokenizers have no reasoning mode, and they refuse even the effort "none".
    has_efforts = getattr(tokenizer.tokenizer.instruct_tokenizer.tokenizer, "model_settings_builder", None)
    asked = {"reasoning_effort": effort} if effort and (has_efforts or effort != "none") else {}
    messages = _with_texts(messages, lambda text: prefix_to_tokenise(tokenizer, text, limit))
    return list(tokenizer.apply_chat_template(messages, return_dict=False, **ending, **asked))


def _in_readable_form(tokenizer: Any, messages: list[Message], variables: Mapping[str, Any]) -> list[Message]:
    """Return the messages as given, or in another form if the template would lose or garble their text.

    Some templates read only strings, and print a list of parts as Python does. Others read only parts,
    and drop a string. Trials with markers in place of the texts show which form it reads for each role.
    """
    markers: list[str] = []

    def mark(text: str) -> str:
        markers.append(f"Marker{len(markers)}.")
        return markers[-1]

    marked = _with_texts(messages, mark)
    roles = list(dict.fromkeys(message.get("role") for message in messages))
    forms = _as_given, _as_string, _as_parts

    def convert(messages: list[Message], choice: tuple[Any, ...]) -> list[Message]:
        return [choice[roles.index(message.get("role"))](message) for message in messages]

    @cache
    def shown(choice: tuple[Any, ...]) -> tuple[set[str], int]:
        """Return the markers that appear with this form for each role, and how many appear ungarbled."""
        try:
            text = tokenizer.apply_chat_template(convert(marked, choice), tokenize=False, **variables)
        except Exception:  # A template is a program, and may raise anything.
            return set(), -1
        found = set(re.findall(r"Marker\d+\.", text))
        return found, len(found - set(re.findall(r"'text': '(Marker\d+\.)", text)))

    best = given = (_as_given,) * len(roles)
    for changed in (roles, *([role] for role in roles)):  # Most templates read one form for all roles.
        for form in forms:
            if shown(best)[1] == len(markers):
                return convert(messages, best)
            choice = tuple(form if role in changed else old for role, old in zip(roles, best, strict=True))
            if shown(choice)[0] >= shown(given)[0] and shown(choice)[1] > shown(best)[1]:
                best = choice
    return convert(messages, best)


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
    """Return the ids between a user's message and the reply, in a finished turn and in a prompt."""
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
    except Exception:  # The template refuses a plain conversation, and it may raise anything.
        return ()
    prompt = prompts[0]
    start = len(prompt) - shared([ids[::-1] for ids in prompts])
    found = prompt[start : shared([prompt, turn])], prompt[start:]
    # Some dialogue models' templates have only white space there, which any text may contain.
    return tuple(dict.fromkeys(tuple(ids) for ids in found if tokenizer.decode(ids).strip()))
