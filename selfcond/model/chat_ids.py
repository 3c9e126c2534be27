"""Telling a chat from its token ids: the tokens that its template puts before a reply."""

from collections.abc import Mapping
from functools import lru_cache
from itertools import takewhile
from typing import Any
from weakref import WeakKeyDictionary

from transformers import AutoTokenizer, PreTrainedModel

from selfcond.model.anatomy import Tokenizer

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


def render_chat(tokenizer: Any, messages: list[Any], for_reply: bool, variables: Mapping[str, Any]) -> Any:
    """Text, or token ids from a template in code, whose control tokens no text stands for."""
    if tokenizer.chat_template:
        return tokenizer.apply_chat_template(
            messages, add_generation_prompt=for_reply, tokenize=False, **variables
        )
    effort = variables.get("reasoning_effort")
    # The older ones never reason unasked, and refuse to be told so.
    has_efforts = getattr(tokenizer.tokenizer.instruct_tokenizer.tokenizer, "model_settings_builder", None)
    asked = {"reasoning_effort": effort} if effort and (has_efforts or effort != "none") else {}
    ending = {"add_generation_prompt" if for_reply else "continue_final_message": True}
    return tokenizer.apply_chat_template(messages, return_dict=False, **ending, **asked)


def reply_openings(tokenizer: Tokenizer | None) -> tuple[tuple[int, ...], ...]:
    """The ids between a user's words and the reply: in a finished turn, and in a prompt if it has more."""
    return _openings(tokenizer, str(tokenizer.chat_template)) if tokenizer and can_chat(tokenizer) else ()


@lru_cache(maxsize=4)
def _openings(tokenizer: Any, template: str) -> tuple[tuple[int, ...], ...]:
    def encode(*contents: str) -> list[int]:
        messages = [{"role": r, "content": c} for r, c in zip(("user", "assistant"), contents, strict=False)]
        chat = render_chat(tokenizer, messages, len(contents) == 1, {})
        return list(tokenizer.encode(chat, add_special_tokens=False) if isinstance(chat, str) else chat)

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
