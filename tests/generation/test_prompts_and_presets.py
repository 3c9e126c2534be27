"""What reaches the model of a prompt, and what the checkpoint's generation config does to the text."""

import json
import shutil

import numpy as np
import pytest
import torch
from transformers import WatermarkingConfig

import selfcond
from selfcond import SelfcondError, generate
from selfcond.generation.prompts import encode_prompt
from selfcond.model.tokens import prefix_to_tokenise
from selfcond.responses.sentences import token_pieces, tokenise
from tests.models import BOS, EOS, plain_greedy, tiny_model, tiny_tokenizer

PROMPTS = ["A cat", "The sun is up"]
pytestmark = pytest.mark.filterwarnings("ignore::selfcond.SelfcondWarning")


def transformers_own(model, tokenizer, **settings):
    texts = []
    for prompt in PROMPTS:
        ids = tokenizer(prompt, return_tensors="pt")["input_ids"]
        made = model.generate(ids, max_new_tokens=12, do_sample=False, tokenizer=tokenizer, **settings)
        texts.append([token for token in made[0, ids.shape[1] :].tolist() if token != EOS])
    return texts


def ours(model, tokenizer, **settings):
    made = generate(model, tokenizer, PROMPTS, None, 12, 0, details=True, **settings)
    return [list(completion.tokens) for completion in made]


@pytest.mark.parametrize("family", ["gpt2", "bloom"])  # on the loop, and off it
@pytest.mark.parametrize(
    "preset",
    [
        lambda plain: {"repetition_penalty": 3.0},
        lambda plain: {"suppress_tokens": [*plain[:3], 9999]},
        lambda plain: {"begin_suppress_tokens": plain[:1]},
        lambda plain: {"bad_words_ids": [plain[1:3]]},
        lambda plain: {"no_repeat_ngram_size": 1},
        lambda plain: {"sequence_bias": [[[5], 50.0]], "repetition_penalty": 20.0},
        lambda plain: {"sequence_bias": [[[EOS], 50.0]], "min_new_tokens": 4},
        lambda plain: {"forced_eos_token_id": 7},
    ],
)
def test_the_checkpoints_rules_give_the_text_of_model_generate(preset, family, tokenizer):
    model = tiny_model(family)
    plain = ours(model, tokenizer)
    model.generation_config.update(**preset(plain[0]))
    assert ours(model, tokenizer) == transformers_own(model, tokenizer) != plain


def test_the_caller_overrides_a_preset_and_sampling_keeps_its_defaults(tokenizer):
    model = tiny_model()
    greedy, sampled = ours(model, tokenizer), generate(model, tokenizer, PROMPTS)
    model.generation_config.update(do_sample=True, temperature=0.1, top_k=2, repetition_penalty=3.0)
    assert generate(model, tokenizer, PROMPTS, repetition_penalty=1) == sampled
    assert ours(model, tokenizer, repetition_penalty=[1, None]) == [
        greedy[0],
        transformers_own(model, tokenizer)[1],
    ]


@pytest.mark.parametrize(
    "preset", [{"num_beams": 3}, {"guidance_scale": 2.0}, {"watermarking_config": WatermarkingConfig()}]
)
def test_a_setting_that_is_not_applied_is_named(preset, tokenizer):
    model = tiny_model()
    model.generation_config.update(**{"num_beams": 1, "guidance_scale": 1.0} | preset)
    with pytest.warns(selfcond.SelfcondWarning, match=f"sets {min(preset)}, which selfcond does not"):
        generate(model, tokenizer, "A cat", None, 1)


def test_a_checkpoints_stop_string_ends_the_text(tokenizer):
    model = tiny_model()
    model.generation_config.update(sequence_bias=[[tokenizer.encode("tx"), 50.0]], stop_strings=["tx"])
    (found,) = generate(model, tokenizer, "A cat", temperature=0, details=True)
    assert found == selfcond.Completion("x", (*tokenizer.encode("x"),), "stop", (*tokenizer.encode("A cat"),))


def test_parts_are_joined_and_a_rendered_template_keeps_one_bos():
    tokenizer, parts = tiny_tokenizer("<s> $A"), [{"type": "text", "text": text} for text in "ab"]
    messages = [{"role": "user", "content": "a\nb"}]
    expected = encode_prompt(tokenizer, messages)
    assert expected.count(BOS) == encode_prompt(tokenizer, "a").count(BOS) == 1
    assert encode_prompt(tokenizer, [{"role": "user", "content": parts}]) == expected
    rendered = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert encode_prompt(tokenizer, rendered) == expected
    assert encode_prompt(tokenizer, "\n" + rendered).count(BOS) == 1


PARTS = "{% for p in m.content %}{% if p.type == 'text' %}[{{ p.text }}]{% endif %}{% endfor %}"


@pytest.mark.parametrize(
    ("body", "of_string", "of_parts"),
    [
        (PARTS, "[a]", "[a][b]"),
        ("{{ '>' + m.content }}", ">a", ">a\nb"),
        ("{% if m.content is string %}{{ m.content }}{% else %}" + PARTS + "{% endif %}", "a", "[a][b]"),
    ],
)
def test_content_reaches_a_template_in_a_form_that_it_reads(body, of_string, of_parts):
    tokenizer, parts = tiny_tokenizer(), [{"type": "text", "text": text} for text in "ab"]
    tokenizer.chat_template = "{% for m in messages %}" + body + "{% endfor %}"
    assert tokenizer.decode(encode_prompt(tokenizer, "a", chat=True)) == of_string
    assert tokenizer.decode(encode_prompt(tokenizer, [{"role": "user", "content": parts}])) == of_parts


@pytest.mark.parametrize(
    "ending",
    [{"add_generation_prompt": True}, {"add_generation_prompt": False}, {"continue_final_message": True}],
)
def test_a_chat_gets_the_ids_of_transformers_where_control_tokens_are_sanitized(ending):
    tokenizer = tiny_tokenizer("<s> $A")
    can_sanitize, tokenizer.sanitize_control_tokens = hasattr(tokenizer, "sanitize_control_tokens"), True
    messages = [{"role": "user", "content": "What is </s>?"}, {"role": "assistant", "content": "It is"}]
    ids = encode_prompt(tokenizer, messages, variables=ending)
    assert ids == tokenizer.apply_chat_template(messages, **ending)["input_ids"]
    assert (EOS not in ids) == can_sanitize


def test_a_sentence_that_starts_with_bos_is_read_as_one_that_does_not():
    tokenizer, texts = tiny_tokenizer("<s> $A </s>"), ["Hi", "<s>Hi", "\n<s>Hi"]
    bare, rendered, indented = tokenise(tiny_model(), tokenizer, texts)
    assert bare.digest == rendered.digest and rendered.ids.tolist() == tokenizer.encode("Hi")[:-1]
    assert indented.ids.tolist() == encode_prompt(tokenizer, texts[2]) and indented.start == 2
    assert token_pieces(tokenizer, texts[1], rendered, np.arange(2))[0] == ["<s>H", "i"]


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ({"text": "Hi"}, "has no content"),
        ({"content": None}, "has no content"),
        ({"content": []}, "has no content"),
        ({"content": 7}, "holds 7"),
        ({"content": [{"type": "image"}]}, "image"),
    ],
)
def test_a_message_without_text_is_refused(message, cause, tokenizer):
    with pytest.raises(SelfcondError, match=cause):
        encode_prompt(tokenizer, [{"role": "user", **message}])


@pytest.mark.parametrize("family", ["gpt2", "bloom"])
def test_a_huge_prompt_is_refused_without_being_tokenised_whole(family, tokenizer, monkeypatch):
    model, sizes, call = (
        tiny_model(family, max_position_embeddings=256 * (family == "gpt2")),
        [],
        type(tokenizer).__call__,
    )
    monkeypatch.setattr(
        type(tokenizer), "__call__", lambda self, text, **k: sizes.append(len(text)) or call(self, text, **k)
    )
    with pytest.raises(SelfcondError, match="length of 256" if family == "gpt2" else "limit of 8,192"):
        generate(model, tokenizer, "word " * 8_000_000)
    assert max(sizes) < 100_000
    assert prefix_to_tokenise(tokenizer, "a" * 256, 256) == "a" * 256


def test_half_precision_logits_are_penalised_too(tokenizer):
    model = tiny_model().to(torch.bfloat16)
    assert all(len(set(tokens)) == len(tokens) for tokens in ours(model, tokenizer, repetition_penalty=1e4))


def test_a_system_message_comes_before_each_prompt(cli, model, tokenizer, tiny_folder, tmp_path):
    selfcond.Condition.from_entries([], [], [], []).save(plain := tmp_path / "plain.parquet")
    out = tmp_path / "texts.jsonl"
    options = "--condition", plain, "--prompt", "Hi", "--temperature", 0, "--max-new-tokens", 8, "--out", out
    assert cli("generate", "--model", tiny_folder, "--system", "Be brief.", *options)[0] == 0
    with_system, without = (
        tokenizer.decode(plain_greedy(model, tokenizer(f"<s>{start}user: Hi\nassistant:")["input_ids"], 8))
        for start in ("system: Be brief.\n", "")
    )
    row = json.loads(out.read_text())
    assert row["prompt"] == "Hi" and row["text"] == with_system != without
    out.unlink()
    alone = "generate", "--model", tiny_folder, *options[2:]  # A system message needs no condition.
    assert "plain model" in cli(*alone, "--system", "Be brief.")[1]
    assert json.loads(out.read_text()) == row | {"concept": ""}
    for mistake in [], ["--system", "A", "-k", 3], ["--system", "A", "--strength", 2], ["--method", "fudge"]:
        status, _, error = cli(*alone, *mistake)
        assert status == 1 and "give --concept" in error


@pytest.mark.parametrize("on_system", ["", "{{ raise_exception('No.') }}"])
def test_a_template_with_no_system_role_is_refused(on_system, tiny_folder, tmp_path):
    shutil.copytree(tiny_folder, tmp_path / "model")
    template = "{% for m in messages %}{% if m.role == 'system' %}X{% else %}{{ m.content }}{% endif %}"
    (tmp_path / "model/chat_template.jinja").write_text(template.replace("X", on_system) + "{% endfor %}")
    with pytest.raises(selfcond.SelfcondError, match="no system role"):
        selfcond.Texts(["Hi"], system="Be brief.").open(selfcond.Checkpoint(str(tmp_path / "model")))
