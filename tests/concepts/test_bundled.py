import re
import warnings

import pytest
from sklearn.metrics import roc_auc_score

from selfcond.concepts import bundled_names, load_concept

pytestmark = pytest.mark.parametrize("name", ["football", "woman", "man"])


def test_loads_by_name_without_a_warning(name):
    with warnings.catch_warnings(action="error"):
        concept = load_concept(name)
    assert name in bundled_names()
    assert concept.name == name
    assert "model-written and model-labelled" in concept.source


def test_has_enough_distinct_sentences(name):
    concept = load_concept(name)
    assert len(concept.positives) >= 100
    assert len(concept.negatives) >= 250
    assert len(set(concept.sentences)) == len(concept.sentences)


def test_only_positives_hold_the_keyword(name):
    concept = load_concept(name)
    assert all(re.search(rf"\b{name}\b", s, re.IGNORECASE) for s in concept.positives)
    assert not [s for s in concept.negatives if re.search(r"(?i)football|soccer|\b(wo)?m[ae]n\b", s)]


def test_positives_are_varied(name):
    positives = [s.lower() for s in load_concept(name).positives]
    assert len({len(re.split(rf"\b{name}\b", s)[0].split()) for s in positives}) >= 10
    assert len({tuple(s.split()[:4]) for s in positives}) >= 0.9 * len(positives)


@pytest.mark.parametrize("length", [len, lambda s: len(s.split())], ids=["characters", "words"])
def test_length_does_not_predict_the_label(name, length):
    concept = load_concept(name)
    assert 0.4 <= roc_auc_score(concept.labels, [length(s) for s in concept.sentences]) <= 0.6
