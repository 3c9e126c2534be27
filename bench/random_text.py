"""Text for models of random weights, in which each word is the number of a token."""

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from selfcond import Concept


def number_tokenizer(vocabulary: int) -> PreTrainedTokenizerFast:
    core = Tokenizer(models.WordLevel({str(token): token for token in range(vocabulary)}, "0"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=core)


def sentence_lengths(count: int, seed: int = 0) -> np.ndarray:
    """Return sentence lengths like those of an encyclopedia, with 34 tokens on average."""
    return (np.random.default_rng(seed).gamma(4, 8, count) + 2).astype(int)


def random_texts(vocabulary: int, lengths: np.ndarray, seed: int = 0) -> list[str]:
    random = np.random.default_rng(seed)
    return [" ".join(map(str, random.integers(1, vocabulary, int(length)))) for length in lengths]


def random_concept(vocabulary: int, sentences: int, seed: int = 0) -> Concept:
    """Return a concept of random sentences, with the same share of positives as the paper's concepts."""
    texts, positives = random_texts(vocabulary, sentence_lengths(sentences, seed), seed), sentences * 7 // 17
    return Concept("random", tuple(texts[:positives]), tuple(texts[positives:]))
