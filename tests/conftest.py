import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

# Triton reads this when a kernel is defined, so it is set before any is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=30)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def device():
    """Where Triton kernels run: natively on CUDA, else on CPU tensors under the interpreter."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def pretend_gpu():
    """Makes `.to("cuda")` work on a CPU, and watches what the device is asked: see tests/pretend_gpu."""
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        pytest.skip("Triton's interpreter is off beside a real GPU")
    from tests.pretend_gpu import pretending

    with pretending() as gpu:
        yield gpu


@pytest.fixture(scope="session")
def shared():
    """Reference data that is not ours to ship, in a folder `shared` beside the checkout."""
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("no reference data beside the checkout")
    return folder


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    """Keep the command line's responses out of the user's cache."""
    monkeypatch.setenv("SELFCOND_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="session", autouse=True)
def trusted_hooks():
    """Tests watch the fast paths through hooks and modes, so their code does not count as foreign."""
    from selfcond.model.findings import OWN

    OWN.add("tests")


@pytest.fixture
def foreign_hooks(monkeypatch):
    """The test's code counts as foreign, as a user's does."""
    from selfcond.model.findings import OWN

    monkeypatch.setattr("selfcond.model.findings.OWN", OWN - {"tests"})


@pytest.fixture
def lean_recording(monkeypatch):
    """Even a few sentences are recorded on lean blocks."""
    monkeypatch.setattr("selfcond.engine.runner.LEAN_TOKENS", {"cpu": 0})


@pytest.fixture(scope="session")
def tokenizer():
    from tests.models import tiny_tokenizer

    return tiny_tokenizer()


@pytest.fixture(scope="module")
def model():
    """A tiny random GPT-2."""
    from tests.models import tiny_model

    return tiny_model()


@pytest.fixture(scope="module")
def experts(model, tokenizer):
    from selfcond import find_experts
    from tests.models import PETS

    return find_experts(model, tokenizer, PETS)


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory, tokenizer):
    """A tiny random GPT-2 on disk, for `--model`."""
    from tests.models import tiny_model

    folder = tmp_path_factory.mktemp("tiny-gpt2")
    tiny_model().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def cli(capsys):
    """Run the command line in this process; gives (exit status, stdout, stderr)."""
    from selfcond.cli import main

    def run(*arguments):
        capsys.readouterr()
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as error:
            status = error.code
        return status, *capsys.readouterr()

    return run
