import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, roc_auc_score

import selfcond
from selfcond import SelfcondError, SelfcondWarning
from selfcond.engine.runner import fill_batches, plan_batches
from selfcond.model.anatomy import longest_text
from selfcond.responses.means import MeanRecorder
from selfcond.responses.recorder import Recorder
from selfcond.responses.sentences import tokenise
from selfcond_kernels.linear import HAS_KERNEL
from tests.models import FAMILIES, PETS, plain_responses, snapshot, tiny_model, tiny_tokenizer

pytestmark = pytest.mark.usefixtures("lean_recording")


def record(model, tokenizer, texts, **settings):
    with Recorder(model, **settings) as recorder:
        recorder.expect(sentences := tokenise(recorder.model, tokenizer, texts))
        rows, parts = zip(*recorder.batches(sentences), strict=True)
    return torch.cat(parts).cpu()[np.concatenate(rows).argsort()], [site.name for site in recorder.sites]


@pytest.mark.parametrize("family", [*FAMILIES, "opt", "bloom", "openai-gpt"])
def test_every_linear_layer_in_a_block_responds_as_it_does_alone(family, tokenizer, device):
    extra = {"ffn_dim": 48, "word_embed_proj_dim": 32} if family == "opt" else {}
    model = tiny_model(family, **extra).to(device)
    found, layers = record(model, tokenizer, PETS.sentences)
    linear = [n for n, m in model.named_modules() if type(m).__name__ in ("Linear", "Conv1D")]
    assert layers == [name for name in linear if ".0." in name or ".1." in name]
    expected = plain_responses(model, tokenizer, PETS.sentences, layers)
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("pool", ["max", "mean", "last"])
@pytest.mark.parametrize("template", ["$A", "<s> $A", "<s> $A </s>"])
def test_padding_and_added_tokens_stay_out_of_the_pool(pool, template, device):
    model, tokenizer = tiny_model("llama").to(device), tiny_tokenizer(template)
    found, layers = record(model, tokenizer, PETS.sentences, pool=pool)
    expected = plain_responses(model, tokenizer, PETS.sentences, layers, pool)
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-4)


def test_only_a_large_job_is_recorded_on_lean_blocks(tokenizer, device, monkeypatch):
    monkeypatch.setattr("selfcond.engine.runner.LEAN_TOKENS", {"cpu": 50})
    model = tiny_model("llama").to(device)
    sentences = tokenise(model, tokenizer, PETS.sentences)
    for count in 1, len(sentences), 1:  # A plan that is left from a large job changes nothing.
        with Recorder(model) as recorder:
            recorder.expect(sentences[:count])
            assert recorder.is_lean == (count > 1 and (HAS_KERNEL or device.type == "cuda"))


def test_the_streams_means_are_the_same_in_lean_blocks(tokenizer, device):
    def means(model):
        with MeanRecorder(model) as mean_recorder:
            mean_recorder.make_lean()
            rows, parts = zip(
                *mean_recorder.means.record(tokenise(model, tokenizer, PETS.sentences)), strict=True
            )
        return torch.cat(parts).cpu()[np.concatenate(rows).argsort()]

    hooked = tiny_model("llama")
    hooked.model.layers[0].register_forward_hook(lambda *_: None)
    torch.testing.assert_close(means(tiny_model("llama").to(device)), means(hooked), atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_responses_keep_the_models_dtype(dtype, tokenizer, device):
    model = tiny_model("llama").to(device, dtype)
    found, layers = record(model, tokenizer, PETS.sentences)
    expected = plain_responses(model, tokenizer, PETS.sentences, layers)
    assert found.dtype == dtype
    assert (found - expected).float().norm() < 0.03 * expected.float().norm()


def test_table_equals_scikit_learn(tokenizer, device):
    model = tiny_model().to(device)
    repeated = selfcond.Concept("pets", PETS.positives + PETS.positives[:1], PETS.negatives)
    experts = selfcond.find_experts(model, tokenizer, repeated, sites="*.1.mlp.c_proj", pool="last")
    responses, _ = record(model, tokenizer, repeated.sentences, sites="*.1.mlp.c_proj", pool="last")
    labels = np.array(repeated.labels)
    assert experts.table.column_names == [
        "layer",
        "unit",
        "ap",
        "auroc",
        "on_mean",
        "on_p50",
        "on_p90",
        "off_mean",
    ]
    rows = experts.table.to_pylist()
    assert len(rows) == 32
    assert rows == sorted(rows, key=lambda row: (-row["ap"], row["unit"]))
    for row in rows:
        z = responses[:, row["unit"]].numpy()
        expected = [average_precision_score(labels, z), roc_auc_score(labels, z), z[labels].mean()]
        expected += [*np.percentile(z[labels], [50, 90]), z[~labels].mean()]
        assert list(row.values())[2:] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("top", [1, 7, 300, 10_000])
def test_top_is_the_head_of_the_whole_table(top, tokenizer, monkeypatch, device):
    model = tiny_model().to(device)
    whole = selfcond.find_experts(model, tokenizer, PETS)
    monkeypatch.setattr("selfcond.responses.blocks.BLOCK_BYTES", 1)  # many blocks
    cut = selfcond.find_experts(model, tokenizer, PETS, top=top)
    assert cut.table.equals(whole.table.slice(0, top))
    assert cut.is_complete == (top >= len(whole))


def test_the_model_comes_back_unchanged_and_without_dropout(tokenizer):
    model = tiny_model()
    model.transformer.h[0].mlp.register_forward_hook(lambda *_: None)
    expected = selfcond.find_experts(model, tokenizer, PETS).table
    before = snapshot(model.train())
    with torch.autocast("cpu"):
        assert selfcond.find_experts(model, tokenizer, PETS).table.equals(expected)
    assert snapshot(model) == before


def test_fused_experts_are_skipped_and_listed(tokenizer):
    model = tiny_model("mixtral", num_local_experts=4)
    with pytest.warns(SelfcondWarning, match=r"skipped .*layers\.\*\.mlp\.experts"):
        experts = selfcond.find_experts(model, tokenizer, PETS)
    assert "model.layers.1.mlp.experts" in experts.skipped
    assert {name.rpartition(".")[2] for name in experts.table["layer"].to_pylist()} >= {"q_proj", "o_proj"}


def test_layers_that_never_run_are_skipped(tokenizer):
    with pytest.warns(SelfcondWarning, match="crossattention"):
        experts = selfcond.find_experts(tiny_model(add_cross_attention=True), tokenizer, PETS)
    assert len(experts) == 9 * 32 * 2


@pytest.mark.parametrize("top", [None, 5])
def test_units_that_overflow_are_counted_and_never_ranked(top, tokenizer, device):
    model = tiny_model()
    model.transformer.h[1].mlp.c_proj.bias.data[[3, 4]] = torch.tensor([float("inf"), float("nan")])
    model.to(device)
    with pytest.warns(SelfcondWarning, match="2 of 576 units have NaN or inf"):
        experts = selfcond.find_experts(model, tokenizer, PETS, top=top)
    assert (experts.non_finite, len(experts)) == (2, top or 574)
    assert np.isfinite(experts.table["on_mean"].to_numpy()).all()


def test_a_long_sentence_is_refused_or_cut_aloud(tokenizer):
    model, concept = tiny_model(), selfcond.Concept("long", ["cat " * 100], ["sun"])
    with pytest.raises(SelfcondError, match="400 tokens, past the model's context length of 256"):
        selfcond.find_experts(model, tokenizer, concept)
    with pytest.warns(SelfcondWarning, match="cut to 256"):
        cut = selfcond.find_experts(model, tokenizer, concept, truncate=True)
    by_hand = selfcond.find_experts(model, tokenizer, selfcond.Concept("long", ["cat " * 64], ["sun"]))
    assert cut.table.equals(by_hand.table)


@pytest.mark.parametrize("family", ["gpt2", "bloom"])
def test_a_huge_sentence_never_reaches_the_tokenizer_whole(family, tokenizer):
    model, huge, lengths = tiny_model(family), "cat " * 10_000_000, []
    if family == "bloom":
        del model.config.max_position_embeddings  # it states no limit

    def watched(texts, **settings):
        lengths.append(len("".join(texts)))
        return tokenizer(texts, **settings)

    watched.bos_token = None
    with pytest.raises(SelfcondError, match=r"has over .* tokens, past .*--truncate"):
        tokenise(model, watched, ["sun", huge])
    with pytest.warns(SelfcondWarning, match="2 sentence.* cut"):
        first, second = tokenise(model, watched, [huge, huge[:100_000]], truncate=True)
    assert first.digest == second.digest and len(first.ids) == longest_text(model)
    assert max(lengths) < 1_000_000


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"sites": "*.mlp.*,nope"}, "no site matches 'nope'"),
        ({"pool": "sum"}, "pooling"),
        ({"top": 0}, "top"),
    ],
)
def test_bad_settings_are_named(settings, cause, tokenizer):
    with pytest.raises(SelfcondError, match=cause):
        selfcond.find_experts(tiny_model(), tokenizer, PETS, **settings)


@pytest.mark.filterwarnings("error::selfcond.SelfcondWarning")
def test_an_offloaded_model_gives_the_same_experts_and_text(tiny_folder, tokenizer, tmp_path):
    from transformers import AutoModelForCausalLM

    places = {f"transformer.{name}": "cpu" for name in ("wte", "wpe", "drop", "ln_f", "h.0")}
    places |= {"lm_head": "cpu", "transformer.h.1": "disk"}
    spread = AutoModelForCausalLM.from_pretrained(
        tiny_folder, device_map=places, offload_folder=tmp_path / "off"
    )
    whole = AutoModelForCausalLM.from_pretrained(tiny_folder)
    tables = [selfcond.find_experts(m, tokenizer, PETS, store=tmp_path / "store") for m in (spread, whole)]
    assert len(selfcond.Store(tmp_path / "store").entries()) == 1
    alone = selfcond.find_experts(whole, tokenizer, PETS)
    assert tables[0].table["ap"].to_pylist() == pytest.approx(alone.table["ap"].to_pylist())
    texts = [
        selfcond.generate(m, tokenizer, ["A cat"], tables[0].top(40), temperature=0) for m in (spread, whole)
    ]
    assert texts[0] == texts[1]


@given(st.lists(st.integers(1, 90), min_size=1, max_size=200), st.integers(16, 400), st.integers(1, 50))
def test_batches_hold_each_sentence_once_within_their_limits(lengths, max_tokens, max_rows):
    lengths = np.array(lengths)
    batches = plan_batches(lengths, max_tokens, max_rows, 8)
    assert sorted(np.concatenate(batches)) == list(range(len(lengths)))
    for rows in batches:
        assert len(rows) == 1 or (len(rows) <= max_rows and len(rows) * lengths[rows].max() <= max_tokens)


@given(st.lists(st.integers(1, 90), min_size=1, max_size=200), st.integers(16, 400), st.integers(1, 50))
def test_unpadded_batches_are_as_full_as_their_limits_allow(lengths, max_tokens, max_rows):
    lengths = np.array(lengths)
    batches = list(fill_batches(lengths, max_tokens, max_rows))
    assert np.concatenate(batches).tolist() == list(range(len(lengths)))
    for rows in batches:
        assert len(rows) == 1 or (len(rows) <= max_rows and lengths[rows].sum() <= max_tokens)
    for rows in batches[:-1]:
        assert len(rows) == max_rows or lengths[rows[0] : rows[-1] + 2].sum() > max_tokens


@pytest.mark.skipif(not torch.cuda.is_available(), reason="a CPU's 16-bit blocks are not lean")
def test_rounding_does_not_keep_a_deep_model_from_being_lean():
    with Recorder(tiny_model("llama", num_hidden_layers=32).to("cuda", torch.bfloat16)) as recorder:
        recorder.make_lean()
        assert recorder.is_lean


def test_batches_have_almost_no_padding():
    lengths = np.random.default_rng(0).gamma(4, 8, 1700).astype(int) + 3
    batches = plan_batches(lengths, 1024, 1000, 24)
    assert sum(len(rows) * lengths[rows].max() for rows in batches) < 1.02 * lengths.sum()


def test_only_whole_causal_models_are_taken():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    encoder = transformers.BertLMHeadModel(transformers.BertConfig(vocab_size=300, **sizes))
    for model, cause in ((encoder, "is an encoder"), (tiny_model().base_model, "no LM head")):
        with pytest.raises(SelfcondError, match=cause):
            Recorder(model)
