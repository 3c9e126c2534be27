import gc
import re
import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import psutil
import pytest
import torch

import selfcond
from selfcond import Concept, SelfcondError
from selfcond.model import memory
from selfcond.model.memory import enough_memory, free_memory
from selfcond.study.methods.training import examples_for
from tests.models import PETS, tiny_model, tiny_tokenizer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these limits are Linux's")


def refusals_under_limits():
    """Return, for each limit, the error of a run that needs 1.05 GB when 700 MiB are left under it."""
    model, tokenizer, errors = tiny_model("llama", intermediate_size=32768), tiny_tokenizer(), {}
    many = Concept("many", [f"cat {i}" for i in range(1000)], [f"{i}" for i in range(1000)])
    selfcond.find_experts(model, tokenizer, PETS, top=1)  # This loads the kernels.
    for kind, field in (resource.RLIMIT_DATA, "data"), (resource.RLIMIT_AS, "vms"):
        gc.collect()
        before = resource.getrlimit(kind)
        resource.setrlimit(kind, (getattr(psutil.Process().memory_info(), field) + (700 << 20), before[1]))
        try:
            selfcond.find_experts(model, tokenizer, many)
        except SelfcondError as error:
            errors[field] = str(error)
        finally:
            resource.setrlimit(kind, before)
    return errors


def test_the_limit_of_the_process_refuses_a_run_before_it_starts():
    # This needs a new process. Here, memory that earlier tests left could be freed after the limit is set,
    # and the run would then fit.
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        errors = pool.submit(refusals_under_limits).result()
    assert errors.keys() == {"data", "vms"}
    for error in errors.values():
        assert re.search(r"take 1.05 GB and \d+ MB of memory is free; .*--store", error)


@pytest.mark.parametrize(
    ("line", "folder", "files"),
    [
        ("0::/jobs/one", "jobs", {"max": 9000, "current": 5000, "stat": "anon 4000\ninactive_file 1000"}),
        (
            "4:memory:/hidden",
            "memory",
            {"limit_in_bytes": 9000, "usage_in_bytes": 5000, "stat": "active_file 1\ntotal_active_file 1000"},
        ),
    ],
)
def test_a_control_group_above_the_process_counts(line, folder, files, tmp_path, monkeypatch):
    (tmp_path / "cgroup").write_text(f"1:cpu:/\n{line}\n")
    (tmp_path / folder / "one").mkdir(parents=True)
    (tmp_path / folder / "one" / "memory.max").write_text("max\n")
    for name, text in files.items():
        (tmp_path / folder / f"memory.{name}").write_text(f"{text}\n")
    monkeypatch.setattr(memory, "MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    assert free_memory() == 5000


@pytest.mark.parametrize("allocate", [torch.empty, np.empty, bytearray])
def test_a_failed_allocation_is_named(allocate):
    with pytest.raises(SelfcondError, match="not enough memory for a trial"), enough_memory("a trial"):
        allocate(1 << 58)
    with pytest.raises((RuntimeError, ValueError), match="negative"), enough_memory("a trial"):
        allocate(-1)


@pytest.mark.filterwarnings("ignore::selfcond.SelfcondWarning")
@pytest.mark.parametrize("family", ["llama", "bloom"])  # on and off the decode loop
def test_a_failed_allocation_in_any_run_is_named(family, tokenizer):
    model = tiny_model(family)
    model.get_input_embeddings().register_forward_hook(lambda *_: torch.empty(1 << 58))
    for run in (
        lambda: selfcond.generate(model, tokenizer, "Once"),
        lambda: selfcond.perplexities(model, [[1, 2, 3]]),
        lambda: selfcond.find_experts(model, tokenizer, PETS),
    ):
        with pytest.raises(SelfcondError, match="not enough memory for"):
            run()


@pytest.mark.parametrize("allocate", [torch.empty, bytearray])
def test_a_model_that_does_not_fit_is_named(allocate, tiny_folder, monkeypatch):
    monkeypatch.setattr("transformers.AutoTokenizer.from_pretrained", lambda *_, **__: allocate(1 << 58))
    with pytest.raises(SelfcondError, match=r"not enough memory for the model '.*tiny-gpt2"):
        selfcond.load_model(tiny_folder)


def test_fudge_tokenises_a_huge_line_in_parts(tokenizer):
    line, sizes = "Rain fell on the town. " * 1000 + "A cat." + "x" * 9000, []

    def counting(text, **settings):
        sizes.append(len(text))
        return tokenizer(text, **settings)

    examples = examples_for(counting, PETS, ["cat"], [line])
    assert max(sizes) <= 4000 and any(any(example.labels) for example in examples)
    assert tokenizer.decode([token for example in examples for token in example.ids]) == line
