"""Many concepts as labels over one list of distinct sentences."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from transformers import PreTrainedModel

from selfcond.concepts import Concept
from selfcond.errors import SelfcondError
from selfcond.experts.ranking import Labelled
from selfcond.model.anatomy import Tokenizer
from selfcond.responses.sentences import Sentence, tokenise

OnError = Callable[[Concept, SelfcondError], object] | None


@dataclass
class Corpus:
    """Concepts over one list of distinct sentences."""

    sentences: list[Sentence] = field(default_factory=list)
    concepts: list[Concept] = field(default_factory=list)
    labelled: list[Labelled] = field(default_factory=list)  # one for each concept

    @classmethod
    def of(
        cls,
        model: PreTrainedModel,
        tokenizer: Tokenizer,
        concepts: Sequence[Concept],
        truncate: bool = False,
        on_error: OnError = None,
    ) -> "Corpus":
        return cls.tokenised_by(partial(tokenise, model, tokenizer, truncate=truncate), concepts, on_error)

    @classmethod
    def tokenised_by(
        cls, encode: Callable[[list[str]], list[Sentence]], concepts: Sequence[Concept], on_error: OnError
    ) -> "Corpus":
        corpus = cls()
        by_text: dict[str, int] = {}
        by_digest: dict[bytes, int] = {}  # different texts can have the same tokens
        for concept in concepts:
            if not isinstance(concept, Concept):
                raise SelfcondError(f"expected a Concept, not {type(concept).__name__}; use load_concept")
            new = [text for text in dict.fromkeys(concept.sentences) if text not in by_text]
            try:
                tokenised = encode(new)
            except SelfcondError as error:
                report_error(on_error, concept, error)
                continue
            for text, sentence in zip(new, tokenised, strict=True):
                by_text[text] = by_digest.setdefault(sentence.digest, len(by_digest))
                if len(by_digest) > len(corpus.sentences):
                    corpus.sentences.append(sentence)
            indices = np.array([by_text[text] for text in concept.sentences], np.int32)
            corpus.concepts.append(concept)
            corpus.labelled.append(Labelled(indices, np.array(concept.labels, bool)))
        return corpus


def report_error(on_error: OnError, concept: Concept, error: SelfcondError) -> None:
    if on_error is None:
        raise error
    on_error(concept, error)
