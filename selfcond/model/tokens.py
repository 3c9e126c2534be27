"""Keeping a text that is far too long away from the tokenizer, which needs a hundred times its size."""

from selfcond.errors import TooLong
from selfcond.io.reading import excerpt
from selfcond.model.anatomy import Tokenizer

FIRST_GUESS, MOST = 8, 64  # characters in a token, on average over a text
MARGIN = 64  # tokens; a cut changes how the last few are split


def worth_tokenising(tokenizer: Tokenizer, text: str, limit: int) -> str:
    """`text`, or a start of it that already has more than `limit` tokens, the first `limit` as in `text`."""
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
