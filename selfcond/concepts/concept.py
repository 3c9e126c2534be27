"""A concept: sentences that contain it and sentences that do not."""

import os
import re
from dataclasses import dataclass

from selfcond.errors import SelfcondError
from selfcond.io.reading import as_list, excerpt, is_unicode

MAX_SENTENCES = 1_000_000
MAX_NAME_BYTES = 200  # File systems allow 255 bytes, and a suffix follows.

# Separators, control characters and lone surrogates. WordNet keys hold colons, which only Windows forbids.
_UNSAFE = re.compile(
    r"[/\\\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff" + (':*?"<>|]' if os.name == "nt" else "]")
)


@dataclass(frozen=True, repr=False)
class Concept:
    """Positive and negative sentences, kept verbatim and in order.

    Args:
        name: The concept's name, which must be usable as a file name.
        positives: Sentences that contain the concept.
        negatives: Sentences that do not.
        group: The kind of concept, such as "sense" or "abstract".
        source: Where the sentences come from.

    Example:
        selfcond.Concept("sarcasm", positives=["Oh, great."], negatives=["That is great."])
    """

    name: str
    positives: tuple[str, ...]
    negatives: tuple[str, ...]
    group: str = ""
    source: str = ""

    def __post_init__(self) -> None:
        check_name(self.name)
        for field in ("group", "source"):
            value = getattr(self, field)
            if not isinstance(value, str) or not is_unicode(value):
                raise SelfcondError(f"the concept's {field} is {excerpt(value)}; give it as plain text")
        object.__setattr__(self, "positives", _checked(self.positives, "positive"))
        object.__setattr__(self, "negatives", _checked(self.negatives, "negative"))
        _check_count(len(self.positives) + len(self.negatives))
        if both := set(self.positives).intersection(self.negatives):
            first = next(sentence for sentence in self.positives if sentence in both)
            raise SelfcondError(
                f"{excerpt(first)} is in both classes, positive and negative"
                + (f", as are {len(both) - 1:,} more" if len(both) > 1 else "")
                + "; keep each sentence in one class"
            )

    @property
    def sentences(self) -> tuple[str, ...]:
        """The positives, then the negatives."""
        return self.positives + self.negatives

    @property
    def labels(self) -> tuple[bool, ...]:
        """Whether each of `sentences` is a positive."""
        return (True,) * len(self.positives) + (False,) * len(self.negatives)

    def __repr__(self) -> str:
        return f"Concept({self.name!r}, {len(self.positives)} positives, {len(self.negatives)} negatives)"


def check_name(name: object) -> None:
    """Refuse a name that, used as a file's name, would be a path, a hidden file or too long."""
    if not isinstance(name, str) or not name.strip():
        problem = "it is blank or not text"
    elif found := _UNSAFE.search(name):
        problem = f"it holds {found.group()!r}"
    elif name.startswith("."):
        problem = "it starts with a dot"
    elif len(name.encode()) > MAX_NAME_BYTES:
        problem = f"it is longer than {MAX_NAME_BYTES} bytes"
    else:
        return
    raise SelfcondError(f"{excerpt(name)} cannot name a concept, since {problem}; use a plain file name")


def safe_name(text: str) -> str:
    """Turn `text`, which must not be blank, into a name that `check_name` accepts."""
    name = re.sub(r"^\.", "_", _UNSAFE.sub("_", text.strip()))
    return name.encode()[:MAX_NAME_BYTES].decode(errors="ignore")


def _check_count(count: int) -> None:
    if count > MAX_SENTENCES:
        raise SelfcondError(f"a concept may have at most {MAX_SENTENCES:,} sentences; use a sample of them")


def _checked(given: object, kind: str) -> tuple[str, ...]:
    if isinstance(given, str | bytes | None):
        raise SelfcondError(f"the {kind} sentences are {excerpt(given)}; give a list of sentences")
    sentences = tuple(as_list(given, f"{kind} sentences", ordered=False))
    if not sentences:
        raise SelfcondError(f"there are no {kind} sentences; a concept needs at least one of each class")
    _check_count(len(sentences))
    for number, sentence in enumerate(sentences, 1):
        if not isinstance(sentence, str):
            raise SelfcondError(
                f"{kind} sentence {number} is {excerpt(sentence)}, not text; fix or remove it"
            )
        if not sentence.strip():
            raise SelfcondError(f"{kind} sentence {number} is blank; remove it")
        if not is_unicode(sentence):
            raise SelfcondError(
                f"{kind} sentence {number}, {excerpt(sentence)}, cannot be encoded as UTF-8, since it holds "
                "half of a surrogate pair; fix or remove it"
            )
    return sentences
