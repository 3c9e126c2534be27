import warnings
from dataclasses import replace
from functools import partial

import pytest

import selfcond
from tests.models import PETS, tiny_model, tiny_tokenizer
from tests.serve.harness import serving


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv("SELFCOND_API_KEY", raising=False)


@pytest.fixture(scope="package")
def bos_tokenizer():
    """It adds a BOS of its own, as its chat template does."""
    return tiny_tokenizer("<s> $A")


@pytest.fixture(scope="package")
def tables(bos_tokenizer):
    opposite = selfcond.Concept("rain", PETS.negatives, PETS.positives)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", selfcond.SelfcondWarning)
        pets, rain = (selfcond.find_experts(tiny_model(), bos_tokenizer, c) for c in (PETS, opposite))
    return {
        "pets": replace(pets, tuned={"completion": 12, "chat": 7, "completion,kind=det0": 90}),
        "rain": rain,
    }


@pytest.fixture(scope="package")
def folder(tmp_path_factory, tables):
    folder = tmp_path_factory.mktemp("experts")
    for name, experts in tables.items():
        experts.save(folder / f"{name}.parquet")
    return folder


@pytest.fixture(scope="package")
def library(bos_tokenizer):
    """`selfcond.generate` on a copy of the served model."""
    return partial(selfcond.generate, tiny_model(), bos_tokenizer)


@pytest.fixture(scope="package")
def server(bos_tokenizer, folder):
    with serving(tiny_model(), bos_tokenizer, folder, max_tokens=200, max_body=20_000) as client:
        yield client


@pytest.fixture
def serve(bos_tokenizer, folder):
    """Opens a server of the test's own."""
    return lambda folder=folder, **settings: serving(tiny_model(), bos_tokenizer, folder, **settings)
