"""Loading what transformers loads, and saying why a checkpoint does not load."""

import copy
import json
import shutil
from unittest.mock import MagicMock

import numpy as np
import peft
import pytest
import torch
from huggingface_hub import constants
from huggingface_hub.errors import GatedRepoError, RevisionNotFoundError
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import selfcond
from selfcond import SelfcondError, load_model
from selfcond.concepts.building.running import build_keywords
from selfcond.concepts.building.sampling import Plan
from selfcond.export.writing import export
from selfcond.model.anatomy import context_length
from selfcond.model.tokens import encode_chat
from tests.conformance.families import build
from tests.models import CHAT_TEMPLATE, PETS, plain_responses, snapshot, tiny_model

OLD, NEW = "a" * 40, "b" * 40
IDS = torch.tensor([[1, 2, 3, 4]])
pytestmark = pytest.mark.filterwarnings("ignore::selfcond.SelfcondWarning")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """An offline hub cache. `hub(name, commit, branch)` gives the folder in which to save a revision."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def revision(name, commit, branch):
        repository = tmp_path / "hub" / f"models--someone--{name}"
        for folder in ("refs", f"snapshots/{commit}", f".no_exist/{commit}"):
            (repository / folder).mkdir(parents=True, exist_ok=True)
        (repository / "refs" / branch).write_text(commit)
        for absent in (
            "processor_config",
            "video_preprocessor_config",
            "audio_tokenizer_config",
            "chat_template",
        ):
            (repository / ".no_exist" / commit / f"{absent}.json").touch()
        return repository / "snapshots" / commit

    return revision


def save(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return folder


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def with_lora(model, **settings):
    settings = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False, **settings)
    return peft.get_peft_model(model, settings).eval()


def assert_same_logits(found, expected):
    torch.testing.assert_close(found(IDS).logits, expected(IDS).logits)


def test_a_revision_pins_the_model_and_its_tokenizer(hub, tokenizer, cli, tmp_path):
    old, other = tiny_model("llama", 1), copy.deepcopy(tokenizer)
    other.chat_template = "other"
    save(hub("tiny", OLD, "v1"), old, tokenizer)
    save(hub("tiny", NEW, "main"), tiny_model("llama", 2), other)
    for revision in ("v1", OLD):
        model, loaded = load_model("someone/tiny", revision=revision)
        assert_same_logits(model, old)
        assert loaded.chat_template == CHAT_TEMPLATE
    assert load_model("someone/tiny")[1].chat_template == "other"
    selfcond.Condition.from_entries(["model.layers.0.mlp.up_proj"], [3], [0.0], [0.0]).save(
        tmp_path / "c.parquet"
    )
    options = "--model", "someone/tiny", "--revision", "v1", "--condition", tmp_path / "c.parquet"
    assert cli("export", *options, "--plain-completion", "--out", tmp_path / "out")[0] == 0
    assert torch.equal(
        load_file(tmp_path / "out" / "model.safetensors")["lm_head.weight"], old.lm_head.weight
    )
    assert selfcond.Checkpoint("someone/tiny", revision="v1").with_name("someone/judge").revision is None


def test_an_adapter_loads_on_its_base_model(hub, tokenizer, tmp_path):
    save(hub("base", NEW, "main"), tiny_model("llama"), tokenizer)
    tuned = with_lora(load_model("someone/base")[0])
    tuned.save_pretrained(hub("tuned", OLD, "v1"), save_embedding_layers=False)
    assert_same_logits(load_model("someone/tuned", revision="v1")[0], tuned)  # The base has no revision v1.
    folder = shutil.copytree(hub("tuned", OLD, "v1"), tmp_path / "tuned")
    own = copy.deepcopy(tokenizer)
    own.chat_template = "own"
    model, loaded = load_model(save(folder, own))
    assert_same_logits(model, tuned)
    assert (loaded.chat_template, model.name_or_path) == ("own", str(folder))
    edit(folder / "adapter_config.json", target_modules=["q_proj", "down_proj", "k_proj"])
    with pytest.raises(SelfcondError, match="lacks 4 of its weights"):
        load_model(folder)
    edit(folder / "adapter_config.json", base_model_name_or_path="someone/gone")
    with pytest.raises(SelfcondError, match="'someone/gone', the base model of the adapter"):
        load_model(folder)
    (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")
    with pytest.raises(SelfcondError, match="pickled"):
        load_model(folder)


def test_an_activated_lora_is_refused_wherever_it_would_be_dropped(tokenizer):
    model = with_lora(tiny_model("llama"), task_type="CAUSAL_LM", alora_invocation_tokens=[2])
    with model.disable_adapter():
        condition = selfcond.find_experts(model, tokenizer, PETS).top(5).any_model()
    for call in (selfcond.generate, selfcond.find_experts):
        with pytest.raises(SelfcondError, match="activated LoRA"):
            call(model, tokenizer, "Hi" if call is selfcond.generate else PETS)
    plain = model(input_ids=IDS).logits
    with selfcond.conditioned(model, condition):  # PEFT's own call still works.
        assert not torch.equal(model(input_ids=IDS).logits, plain)


def test_dora_and_prompt_learning_are_refused_by_name(tokenizer, tmp_path):
    save(tmp_path / "base", tiny_model("llama"), tokenizer)
    with_lora(load_model(tmp_path / "base")[0], use_dora=True).save_pretrained(tmp_path / "dora")
    with pytest.raises(SelfcondError, match=r"DoRA adapter.*pass the PeftModel"):
        load_model(tmp_path / "dora")
    config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(SelfcondError, match="prompt learning"):
        selfcond.generate(peft.get_peft_model(tiny_model("llama"), config), tokenizer, "Hi")


@pytest.mark.parametrize("as_parts", [(), ("system",), ("user",), ("system", "user")])
def test_a_template_may_read_another_form_for_each_role(as_parts, tokenizer):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template = (
        "{% for m in messages %}{% if m.role == 'system' %}{{ m.content }}"
        "{% else %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endif %}{% endfor %}"
    )
    messages = [
        {"role": role, "content": [{"type": "text", "text": text}] if role in as_parts else text}
        for role, text in [("system", "S"), ("user", "u")]
    ]
    assert tokenizer.decode(encode_chat(tokenizer, messages, {})) == "Su"


def test_a_template_in_chat_template_json_is_used(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    (folder / "chat_template.jinja").unlink()
    assert not load_model(folder)[1].chat_template
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": CHAT_TEMPLATE}))
    assert load_model(folder)[1].chat_template == CHAT_TEMPLATE


def test_a_tilde_stands_for_the_home_folder(tiny_folder, experts, cli, tmp_path, monkeypatch):
    home = tmp_path / "home"
    shutil.copytree(tiny_folder, home / "model")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(tmp_path)
    export(*load_model("~/model"), experts.top(3), "~/export", plain_completion=True)
    (home / "prompts.txt").write_text("A cat\n")
    experts.save("~/pets.parquet")
    options = "--model=~/export --experts=~/pets.parquet -k 1 --prompts=~/prompts.txt --out=~/texts.jsonl"
    status, _, err = cli("generate", *options.split(), "--max-new-tokens", 1)
    assert status == 0, err
    (home / "corpus.txt").write_text("\n".join([*PETS.positives, *PETS.negatives]))
    build_keywords("~/corpus.txt", "~/set", ["cat"], plan=Plan(min_sentences=2))
    assert (home / "set" / "cat.json").exists()
    assert (home / "texts.jsonl").exists() and not (tmp_path / "~").exists()


@pytest.mark.parametrize(
    ("file", "changes", "cause"),
    [
        ("config.json", {"num_attention_heads": 5}, "its config did not load.*attention heads"),
        ("config.json", {"rope_parameters": {"rope_type": "yarn"}}, "its config did not load.*factor"),
        ("config.json", {"intermediate_size": 40}, "other shapes than its config"),
        ("config.json", None, "its config is cut or damaged"),
        ("tokenizer.json", {"model": 3}, "its tokenizer did not load"),
        ("tokenizer.json", None, "its tokenizer is cut or damaged"),
    ],
)
def test_a_bad_file_is_named(file, changes, cause, tokenizer, tmp_path):
    save(tmp_path, tiny_model("llama"), tokenizer)
    edit(tmp_path / file, **changes) if changes else (tmp_path / file).write_text("{")
    with pytest.raises(SelfcondError, match=cause):
        load_model(tmp_path)


@pytest.mark.parametrize(
    ("kind", "cause"), [(GatedRepoError, "is gated"), (RevisionNotFoundError, "no revision")]
)
def test_a_refusal_by_the_hub_is_named(kind, cause, hub, monkeypatch):
    def refuse(*args, **kwargs):
        raise kind("No.", response=MagicMock(status_code=403, headers={}))

    monkeypatch.setattr("transformers.utils.hub.hf_hub_download", refuse)
    with pytest.raises(SelfcondError, match=cause):
        load_model("someone/tiny", revision="v1")


@pytest.mark.parametrize("kind", ["dynamic", "yarn", "linear"])
def test_scaled_rope_has_its_longer_context(kind, tokenizer):
    rope = {"rope_type": kind, "factor": 4.0, "rope_theta": 1e4}
    model = tiny_model("llama", max_position_embeddings=12, rope_parameters=rope)
    assert context_length(model) == 48
    before, texts = (
        snapshot(model),
        ["A cat sat on the mat all day long", "Hi", "It is late", "The sun is up again"],
    )
    made = selfcond.generate(model, tokenizer, texts, None, 6, 0, details=True, stop_tokens=[], logprobs=True)
    for done in made:  # A copy each time, since dynamic RoPE remembers the longest text that it has seen.
        settings = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": None, "output_logits": True}
        ids = torch.tensor([done.prompt_tokens])
        expected = copy.deepcopy(model).generate(ids, **settings, return_dict_in_generate=True)
        best = torch.cat(expected.logits).log_softmax(-1).max(-1)
        assert list(done.tokens) == best.indices.tolist()
        np.testing.assert_allclose([entry.logprob for entry in done.logprobs], best.values, atol=1e-4)
    site = "model.layers.1.mlp.down_proj"
    found = selfcond.find_experts(model, tokenizer, selfcond.Concept("c", texts[::3], texts[1:3]), sites=site)
    responses = [plain_responses(copy.deepcopy(model), tokenizer, [text], [site]) for text in texts[::3]]
    on_mean = found.table.sort_by("unit")["on_mean"].to_numpy()
    np.testing.assert_allclose(on_mean, torch.cat(responses).mean(0), atol=1e-4)
    lists = [tokenizer.encode(text) for text in texts]
    losses = [
        copy.deepcopy(model)(ids, labels=ids).loss.item() for ids in (torch.tensor([own]) for own in lists)
    ]
    np.testing.assert_allclose(np.log(selfcond.perplexities(model, lists)), losses, atol=1e-4)
    assert snapshot(model) == before


@pytest.mark.parametrize("loader", ["selfcond", "transformers"])
def test_an_export_has_the_vision_tower_of_the_loaded_revision(loader, hub, tokenizer, tmp_path):
    whole, folders = build("Qwen3.5"), [hub("tiny", OLD, "v1"), hub("tiny", NEW, "main")]
    for folder in folders:
        save(folder, whole, tokenizer)
        (folder / "preprocessor_config.json").write_text(json.dumps(folder.name))
        for weight in whole.parameters():
            weight.data += 0.01
    if loader == "selfcond":
        model, _ = load_model("someone/tiny", revision="v1")
    else:
        model = AutoModelForCausalLM.from_pretrained("someone/tiny", revision="v1")
    condition = selfcond.Condition.from_entries(["model.layers.0.mlp.up_proj"], [3], [0.0], [0.0])
    export(model, tokenizer, condition, tmp_path / "out", plain_completion=True)
    found, pinned = (load_file(folder / "model.safetensors") for folder in (tmp_path / "out", folders[0]))
    tower = [name for name in pinned if "visual" in name]
    assert tower and all(torch.equal(found[name], pinned[name]) for name in tower)
    assert OLD in (tmp_path / "out" / "preprocessor_config.json").read_text()
    shutil.rmtree(folders[0])
    with pytest.raises(SelfcondError, match="vision tower"):
        export(model, tokenizer, condition, tmp_path / "again", plain_completion=True)


def test_a_refused_export_suggests_no_site_of_the_vision_tower():
    model, site = build("Gemma 3, with vision"), "model.language_model.layers.0.mlp.up_proj"
    with pytest.raises(SelfcondError, match="--sites") as refusal:
        selfcond.fold(model, selfcond.Condition.from_entries([site], [3], [0.0], [1.0]))
    globs = str(refusal.value).split("'")[1].split(",")
    assert sorted(globs) == [f"*.self_attn.{name}_proj" for name in "koqv"]
