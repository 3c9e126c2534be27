"""Tokenising plain text: it gets one BOS token at most, and a huge text is not tokenised whole."""

from selfcond.errors import TooLong
from selfcond.io.reading import excerpt
from selfcond.model.anatomy import Tokenizer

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
