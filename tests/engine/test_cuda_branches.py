"""What the library does only on CUDA, on the pretend GPU, against plain hooks on the CPU."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import selfcond
from selfcond.responses.recorder import Recorder
from tests.models import PETS, plain_greedy, plain_hooks, plain_responses, tiny_model
from tests.responses.test_responses import record
from tests.store.test_store import through_shards

pytestmark = pytest.mark.filterwarnings("ignore::selfcond.SelfcondWarning")
SITES = ["model.layers.0.self_attn.v_proj", "model.layers.0.mlp.up_proj", "model.layers.0.mlp.down_proj"]


def small(device="cpu"):
    """The model is tiny, because Triton's interpreter is slow on each block and head."""
    return tiny_model("llama", num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1).to(device)


def forcing(site, count):
    return selfcond.Condition.from_entries([site] * count, range(count), [0] * count, [9.0] * count)


def plain_text(tokenizer, prompt, count, condition):
    return tokenizer.decode(plain_greedy(small(), tokenizer.encode(prompt), count, condition))


@pytest.mark.parametrize("backend", [None, "fused"])
def test_graphs_follow_conditions_that_come_and_go(pretend_gpu, tokenizer, backend):
    conditions = [None, None, forcing(SITES[0], 6), forcing(SITES[1], 30), forcing(SITES[2], 20)]
    lengths = [4, 3, 3, 4, 3]
    texts = selfcond.generate(
        small("cuda"), tokenizer, ["ab"] * 5, conditions, lengths, temperature=0, max_rows=2, backend=backend
    )
    assert texts == [plain_text(tokenizer, "ab", *row) for row in zip(lengths, conditions, strict=True)]
    assert len({text[:3] for text in texts}) == 4
    assert sum(graph.replays for graph in pretend_gpu.graphs) >= 4


def test_conditioned_forces_without_waiting_for_the_device(pretend_gpu):
    model, plain, ids = small("cuda"), small(), torch.arange(12).view(2, 6)
    condition, on_device = forcing(SITES[1], 30), ids.cuda()
    with torch.no_grad(), selfcond.conditioned(model, condition), plain_hooks(plain, condition):
        torch.testing.assert_close(model(on_device).logits.cpu(), plain(ids).logits)
        with pretend_gpu.watch() as seen:
            model(on_device)
    assert seen.launches.names.count("overwrite_kernel") == 1
    assert not seen.syncs.within("LlamaDecoderLayer.forward")


@pytest.mark.parametrize("stored", [False, True])
def test_find_experts(pretend_gpu, lean_recording, tokenizer, tmp_path, stored):
    model, options = small("cuda"), {"sites": SITES[0], "store": tmp_path / "store" if stored else None}
    expected = selfcond.find_experts(small(), tokenizer, PETS, sites=SITES[0]).top(8)
    for _ in range(1 + stored):
        with pretend_gpu.watch() as seen:
            found = selfcond.find_experts(model, tokenizer, PETS, **options).top(8)
        assert "score_rows_kernel" in seen.launches.names
        for column, values in zip(found.by_site(), expected.by_site(), strict=True):
            np.testing.assert_allclose(column[1:], values[1:], atol=1e-5)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_recording_is_lean_and_computes_no_padding(family, pretend_gpu, lean_recording, tokenizer):
    sizes, texts, lengths = {"num_hidden_layers": 1, "num_attention_heads": 2}, ["cat", "A", "sun on"], []
    model = tiny_model(family, **sizes).to("cuda")
    model.get_input_embeddings().register_forward_hook(lambda _, ids, z: lengths.append(ids[0].numel()))
    with pretend_gpu.watch() as seen:
        found, layers = record(model, tokenizer, texts)
    expected = plain_responses(tiny_model(family, **sizes), tokenizer, texts, layers)
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-4)
    assert lengths[-1] == 10 and "attend_kernel" in seen.launches.within("Recorder._record").names


def test_a_model_that_ignores_given_positions_keeps_its_own_blocks(pretend_gpu):
    model = tiny_model(num_hidden_layers=1, num_attention_heads=2).to("cuda")
    model.transformer.wpe.register_forward_pre_hook(lambda _, given: torch.ones_like(given[0]).cumsum(-1) - 1)
    with Recorder(model) as recorder:
        recorder.make_lean()
        assert recorder.runner.is_all_lean and not recorder.is_lean


def test_responses_go_through_shards(pretend_gpu, tmp_path, monkeypatch):
    through_shards(torch.device("cuda"), tmp_path, monkeypatch)


def test_the_server_steers_each_request(pretend_gpu, tokenizer, tmp_path):
    harness = pytest.importorskip("tests.serve.harness")
    experts = selfcond.find_experts(small(), tokenizer, PETS)
    experts.save(tmp_path / "pets.parquet")
    counts = [0, 20, 90]
    with harness.serving(small("cuda"), tokenizer, tmp_path, max_rows=2, max_context=8) as client:

        def ask(k):
            return client.text(
                prompt="ab", max_tokens=4, temperature=0, condition={"concept": "pets", "k": k}
            )

        with ThreadPoolExecutor() as pool:
            texts = [ask(0), *pool.map(ask, counts[1:])]
    assert texts == [plain_text(tokenizer, "ab", 4, experts.top(k)) for k in counts]
    assert len(set(texts)) == 3 and any(graph.replays for graph in pretend_gpu.graphs)
