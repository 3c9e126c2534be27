import json
import re
import shutil
from collections import namedtuple

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import selfcond
from selfcond import Condition, SelfcondError
from selfcond.export import writing
from selfcond.export.folding import fold, folded
from selfcond.export.writing import export
from tests.models import CHAT_TEMPLATE, EOS, FAMILIES, PETS, plain_hooks, snapshot, tiny_model

IDS = torch.randint(0, 256, (2, 12), generator=torch.Generator().manual_seed(0))
BIASED_EVERYWHERE = ["gpt2", "gpt_neox", "llama", "phi"]


def logits(model, condition=None):
    with torch.no_grad(), plain_hooks(model, condition):
        return model(IDS).logits


def reload(folder, **settings):
    model, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **settings)
    assert not any(info.values()), info
    return model


def with_random_biases(model):
    for name, weight in model.named_parameters():
        if name.endswith(".bias"):
            torch.nn.init.normal_(weight, std=0.2)
    return model


def assert_exports(model, tokenizer, condition, folder):
    before, weights = snapshot(model), {name: w.clone() for name, w in model.state_dict().items()}
    export(model, tokenizer, condition, folder, plain_completion=True)
    assert snapshot(model) == before
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    expected = logits(model, condition)
    torch.testing.assert_close(logits(reload(folder)), expected, rtol=1e-4, atol=1e-4)
    assert (expected - logits(model)).abs().max() > 0.01


@pytest.fixture
def table(tokenizer, tmp_path):
    selfcond.find_experts(tiny_model(), tokenizer, PETS).save(tmp_path / "pets.parquet")
    return tmp_path / "pets.parquet"


@pytest.mark.parametrize("family", FAMILIES)
def test_stock_transformers_gives_the_hooked_logits(family, tokenizer, tmp_path):
    model = with_random_biases(tiny_model(family))
    experts = selfcond.find_experts(model, tokenizer, PETS)
    assert_exports(
        model, tokenizer, selfcond.combine(experts.aura(), experts.det0(9)), tmp_path / "suppressed"
    )
    if family not in BIASED_EVERYWHERE:
        with pytest.raises(SelfcondError, match=r"cannot hold a bias at .*mlp") as refusal:
            export(model, tokenizer, experts.top(60), tmp_path / "top")
        assert not (tmp_path / "top").exists()
        globs = re.search("--sites '(.*?)'", str(refusal.value))
        assert (globs is None) == (family in ("mistral", "phi3"))
        if globs is None:
            return
        experts = selfcond.find_experts(model, tokenizer, PETS, sites=globs[1])
    assert_exports(model, tokenizer, experts.top(60), tmp_path / "top")
    assert_exports(model, tokenizer, experts.top(60, strength=0.5), tmp_path / "blend")


def test_only_the_needed_flags_are_set(tokenizer, tmp_path):
    model = tiny_model("llama")
    fold(model, Condition.from_entries(["model.layers.1.mlp.up_proj"], [3], [0], [2.5]))
    assert (model.config.mlp_bias, model.config.attention_bias) == (True, False)
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(logits(reload(tmp_path)), logits(model))


def test_a_flag_that_the_architecture_ignores_is_not_trusted():
    model = tiny_model("mistral", mlp_bias=False)
    with pytest.raises(SelfcondError, match="cannot hold a bias"):
        fold(model, Condition.from_entries(["model.layers.1.mlp.up_proj"], [3], [0], [2.5]))


def test_a_bias_that_loading_would_drop_is_refused(tokenizer, tmp_path):
    model = tiny_model("mistral")
    model.model.layers[0].mlp.up_proj.bias = torch.nn.Parameter(torch.zeros(48))
    condition = Condition.from_entries(["model.layers.0.mlp.up_proj"], [3], [0], [2.5])
    with pytest.raises(SelfcondError, match="would drop it"):
        export(model, tokenizer, condition, tmp_path / "out", plain_completion=True)


def test_an_overwrite_clears_infinite_weights():
    model, condition = tiny_model(), Condition.from_entries(["transformer.h.0.mlp.c_fc"], [3], [0], [2.5])
    model.transformer.h[0].mlp.c_fc.weight.data[:, 3] = torch.inf
    expected = logits(model, condition)
    fold(model, condition)
    torch.testing.assert_close(logits(model), expected)


def test_folded_is_undone_after_an_exception(tokenizer):
    model = tiny_model("llama")
    condition = selfcond.find_experts(model, tokenizer, PETS).top(60)
    before, expected = snapshot(model), logits(model, condition)
    with pytest.raises(KeyError), folded(model, condition):
        torch.testing.assert_close(logits(model), expected)
        raise KeyError
    assert snapshot(model) == before


def test_overflow_is_refused_and_folds_nothing():
    model = tiny_model().half()
    layers = ["transformer.h.0.mlp.c_fc", "transformer.h.1.mlp.c_fc"]
    before = snapshot(model)
    with pytest.raises(SelfcondError, match="overflows"):
        fold(model, Condition.from_entries(layers, [3, 3], [0, 0], [1, 1e6]))
    assert snapshot(model) == before


def test_what_cannot_be_folded_is_refused(tokenizer, tmp_path):
    model = tiny_model("llama")
    condition = selfcond.find_experts(model, tokenizer, PETS).top(200)

    def refused(model, condition, message):
        with pytest.raises(SelfcondError, match=message):
            export(model, tokenizer, condition, tmp_path / "out", plain_completion=True)
        assert not list(tmp_path.iterdir())

    refused(model, condition.with_positions("reply"), "every position")
    refused(model, [condition], "one Condition")
    refused(tiny_model("llama", seed=1), condition, "different model")
    with selfcond.conditioned(model, condition):
        refused(model, condition, "in use")
    first, second = (layer.mlp.up_proj for layer in model.model.layers)
    second.weight = first.weight
    refused(model, condition.any_model(), "shares its weights")
    second.weight = torch.nn.Parameter(first.weight.to(torch.int8), requires_grad=False)
    refused(model, condition, "quantised")
    model = tiny_model("llama")
    layer = model.model.layers[0].mlp.up_proj
    layer.forward = lambda x: 3 * torch.nn.Linear.forward(layer, x)
    refused(model, condition, "different logits")


def test_lora_is_refused_until_merged(tokenizer, tmp_path):
    peft = pytest.importorskip("peft")
    model = tiny_model("llama")
    condition = selfcond.find_experts(model, tokenizer, PETS).top(60).any_model()
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    with pytest.raises(SelfcondError, match="merge_and_unload"):
        export(adapted, tokenizer, condition, tmp_path / "out")
    assert_exports(adapted.merge_and_unload(), tokenizer, condition, tmp_path / "out")


def test_a_failed_write_leaves_nothing(tokenizer, tmp_path, monkeypatch):
    model = tiny_model("llama")
    condition, before = selfcond.find_experts(model, tokenizer, PETS).top(60), snapshot(model)

    def fail(*args):
        raise OSError(28, "full")

    monkeypatch.setattr(writing, "_save_tokenizer", fail)
    with pytest.raises(SelfcondError, match="No space left"):
        export(model, tokenizer, condition, tmp_path / "out", plain_completion=True)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: namedtuple("Usage", "free")(1000))
    with pytest.raises(SelfcondError, match="not enough disk space"):
        export(model, tokenizer, condition, tmp_path / "out", plain_completion=True)
    assert not list(tmp_path.iterdir())
    assert snapshot(model) == before


@pytest.mark.parametrize("token", [EOS, 70], ids=["empty", "looping"])
def test_a_condition_that_breaks_chat_is_refused(token, tokenizer, tmp_path):
    model = tiny_model()
    towards = 1000 * model.transformer.wte.weight[token].detach()
    model.transformer.ln_f.weight.data *= 3
    breaking = Condition.from_entries(["transformer.h.1.mlp.c_proj"] * 32, range(32), [0] * 32, towards)
    with pytest.raises(SelfcondError, match=r"breaks chat: 12 of 12 .* --plain-completion"):
        export(model, tokenizer, breaking, tmp_path / "out")
    assert not list(tmp_path.iterdir())
    export(model, tokenizer, breaking, tmp_path / "out", plain_completion=True)
    # Replies that were broken already are not the condition's doing.
    export(reload(tmp_path / "out"), tokenizer, breaking, tmp_path / "again")


def test_the_command_keeps_dtype_template_and_generation_config(cli, tokenizer, tmp_path):
    source, out = tmp_path / "source", tmp_path / "new" / "out"
    tiny_model("llama").bfloat16().save_pretrained(source)
    tokenizer.save_pretrained(source)
    # Published models have such configs, though transformers refuses to make one.
    generation = {"temperature": 0.6, "do_sample": False, "eos_token_id": [EOS, 3]}
    (source / "generation_config.json").write_text(json.dumps(generation))
    (source / "tokenizer.model").write_bytes(b"pieces")
    concept = tmp_path / "pets.json"
    sentences = {"positive": PETS.positives, "negative": PETS.negatives}
    concept.write_text(json.dumps({"concept": "pets", "sentences": sentences}))
    options = "--concept", concept, "-k", 20, "--device", "cpu"  # a GPU would find the experts in bf16
    status, printed, error = cli("export", "--model", source, *options, "--out", out)
    assert status == 0, error
    assert "20 units" in printed
    written = reload(out)
    assert {weight.dtype for weight in written.parameters()} == {torch.bfloat16}
    assert (written.generation_config.temperature, written.generation_config.eos_token_id) == (0.6, [EOS, 3])
    assert AutoTokenizer.from_pretrained(out).chat_template == CHAT_TEMPLATE
    assert (out / "tokenizer.model").read_bytes() == b"pieces"
    assert len({path.stat().st_mode for path in out.iterdir()}) == 1  # a server may run as another user
    wide = reload(source, dtype=torch.float32)
    expected = logits(wide, selfcond.find_experts(wide, tokenizer, PETS).top(20))
    torch.testing.assert_close(logits(reload(out, dtype=torch.float32)), expected, rtol=1e-4, atol=1e-4)


def test_the_command_finds_no_experts_that_it_could_not_fold(cli, tokenizer, tmp_path):
    tiny_model("mistral").save_pretrained(tmp_path / "source")
    tokenizer.save_pretrained(tmp_path / "source")
    arguments = ["--model", tmp_path / "source", "--concept", "football", "-k", 5, "--out", tmp_path / "out"]
    status, _, error = cli("export", *arguments)
    assert status == 1 and "cannot hold a bias" in error
    assert not (tmp_path / "cache").exists()


def test_the_command_fills_an_empty_folder_and_no_other(cli, tiny_folder, table, tmp_path, monkeypatch):
    def run(out, *more):
        return cli("export", "--model", tiny_folder, "--experts", table, "--out", out, *more)

    (out := tmp_path / "out").mkdir()
    assert run(out, "--kind", "aura", "--plain-completion")[0] == 0
    expected = logits(tiny_model(), selfcond.load_experts(table).aura())
    torch.testing.assert_close(logits(reload(out)), expected, rtol=1e-4, atol=1e-4)
    (here := tmp_path / "here").mkdir()
    monkeypatch.chdir(here)
    contents = {path: path.read_bytes() for path in [table, *out.iterdir(), *tiny_folder.iterdir()]}
    for target, more, message in [
        (out, ["-k", 5], "not empty"),
        (tiny_folder, ["-k", 5], "not empty"),
        (table, ["-k", 5], "not a folder"),
        (".", ["-k", 5], "current folder"),
        ("new", [], "no tuned k"),
        ("new", ["-k", 5, "--kind", "aura"], "takes no k"),
        ("new", ["-k", 99999], "smaller k"),
    ]:
        status, _, error = run(target, *more)
        assert status == 1 and message in error and error.count("\n") == 1
    assert not list(here.iterdir())
    assert all(path.read_bytes() == content for path, content in contents.items())
