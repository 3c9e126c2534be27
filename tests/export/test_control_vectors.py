"""Control vectors, against plain hooks on the blocks' outputs and the `gguf` package's reader and writer."""

import json
from contextlib import ExitStack
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch

import selfcond
from selfcond import Condition, SelfcondError
from selfcond.catalog.catalog import Catalog
from selfcond.catalog.parsing import parse_condition
from selfcond.conditions.checker import ConditionChecker
from selfcond.io.gguf_files import read_control_vector
from tests.bench.test_bench import SMALL
from tests.models import plain_greedy, plain_hooks, snapshot, tiny_model

IDS = torch.randint(0, 256, (2, 12), generator=torch.Generator().manual_seed(0))
FIRST, SECOND = np.random.default_rng(0).normal(0, 3, (2, 32)).astype(np.float32)
SETTINGS = {"granite": {"residual_multiplier": 0.25}, "mixtral": {"num_local_experts": 2}}
LAST = "transformer.h.1.mlp.c_proj"


def write_vector(path, directions, hint="gpt2", **arrays):
    """Write a file as another program would."""
    writer = gguf.GGUFWriter(path, "controlvector")
    writer.add_string("controlvector.model_hint", hint)
    for key, values in arrays.items():
        writer.add_array(key, values)
    for block, direction in directions.items():
        writer.add_tensor(block if isinstance(block, str) else f"direction.{block}", direction)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def shifted_blocks(model, directions):
    """Add each direction to its block's output, as llama.cpp and repeng do."""
    stack, blocks = ExitStack(), getattr(model.base_model, "layers", None) or model.base_model.h
    for index, direction in directions.items():
        add = lambda module, args, output, direction=direction: output + torch.tensor(direction)  # noqa: E731
        stack.enter_context(blocks[index].register_forward_hook(add))
    return stack


def logits(model, hooks):
    with torch.no_grad(), hooks:
        return model(IDS).logits


def shift(site=LAST, scale=1.0, **facts):
    return Condition.from_entries([site] * 2, [3, 7], [scale] * 2, [5.0, -4.0], **facts)


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "mistral", "phi", "granite", "mixtral"])
def test_a_vector_shifts_its_blocks_and_is_written_back(family, tokenizer, tmp_path):
    model = tiny_model(family, num_hidden_layers=4, **SETTINGS.get(family, {}))
    directions, before = {3: FIRST, 1: SECOND}, snapshot(model)
    condition = selfcond.load_condition(write_vector(tmp_path / "in.gguf", directions, family), model)
    expected = logits(model, shifted_blocks(model, directions))
    assert (expected - logits(model, ExitStack())).abs().max() > 0.1
    torch.testing.assert_close(logits(model, plain_hooks(model, condition)), expected, rtol=1e-4, atol=1e-4)
    assert condition.positions == "all"

    selfcond.export_control_vector(model, tokenizer, condition, tmp_path / "out.gguf", plain_completion=True)
    assert snapshot(model) == before
    reader = gguf.GGUFReader(tmp_path / "out.gguf")
    keys = "general.architecture", "controlvector.model_hint", "controlvector.layer_count"
    assert [reader.fields[key].contents() for key in keys] == ["controlvector", family, 2]
    assert [(t.name, t.tensor_type.name) for t in reader.tensors] == [
        ("direction.1", "F32"),
        ("direction.3", "F32"),
    ]
    np.testing.assert_allclose([tensor.data for tensor in reader.tensors], [SECOND, FIRST], rtol=1e-6)
    again = selfcond.load_condition(tmp_path / "out.gguf")  # Our own file needs no model.
    torch.testing.assert_close(logits(model, plain_hooks(model, again)), expected, rtol=1e-4, atol=1e-4)
    with pytest.raises(SelfcondError, match="other weights"):
        ConditionChecker(tiny_model(family, 1, num_hidden_layers=4, **SETTINGS.get(family, {}))).check(again)


@pytest.mark.parametrize("family", ["gemma2", "olmo2"])
def test_a_norm_after_the_last_site_is_refused_in_both_directions(family, tokenizer, tmp_path):
    model = tiny_model(family)
    with pytest.raises(SelfcondError, match="a norm lies between"):
        selfcond.load_condition(write_vector(tmp_path / "in.gguf", {1: FIRST}, family), model)
    with pytest.raises(SelfcondError, match="a norm lies between"):
        selfcond.export_control_vector(
            model, tokenizer, shift("model.layers.1.mlp.down_proj"), tmp_path / "out.gguf"
        )


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        (shift(scale=0.0), "overwrites or scales"),
        (shift(scale=1.5, is_additive=True), "overwrites or scales"),
        (shift().with_strength(0), "changes no unit"),
        (shift(positions="reply"), "every position"),
        (shift(forced_tokens=4), "every position"),
        (shift(skip_first=True), "every position"),
        (shift("transformer.h.1.attn.c_proj"), "not a block's last site"),
        (shift("transformer.h.0.mlp.c_proj"), "first block"),
    ],
)
def test_a_condition_that_is_no_control_vector_is_refused(condition, message, model, tokenizer, tmp_path):
    with pytest.raises(SelfcondError, match=message):
        selfcond.export_control_vector(model, tokenizer, condition, tmp_path / "out.gguf")
    assert not (tmp_path / "out.gguf").exists()


def test_save_does_not_write_parquet_under_a_control_vectors_name(tmp_path):
    with pytest.raises(SelfcondError, match="export_control_vector"):
        shift().save(tmp_path / "out.gguf")


@pytest.mark.parametrize(
    ("directions", "more", "message"),
    [
        ({2: FIRST}, {}, "no such block"),
        ({1: FIRST[:16]}, {}, "has 16 values for block 1, and the hidden size of .* is 32"),
        ({1: FIRST}, {"hint": "qwen2"}, "made for a qwen2 model"),
        ({1: FIRST * np.inf}, {}, "finite floats"),
        ({1: FIRST.reshape(2, 16)}, {}, "finite floats"),
        ({1: FIRST.astype(np.int32)}, {}, "finite floats"),
        ({"token_embd.weight": FIRST}, {}, "not a direction"),
        ({}, {}, "no direction"),
        ({1: FIRST}, {"tokens": ["a"] * 5000}, "as a model is"),
    ],
)
def test_a_file_for_something_else_is_refused(directions, more, message, model, tmp_path):
    with pytest.raises(SelfcondError, match=message):
        selfcond.load_condition(write_vector(tmp_path / "in.gguf", directions, **more), model)


def test_another_programs_vector_needs_a_model_and_may_name_another_family(model, tmp_path):
    path = write_vector(tmp_path / "in.gguf", {0: FIRST}, "qwen2")
    with pytest.raises(SelfcondError, match="needs a model"):
        selfcond.load_condition(path)
    assert selfcond.load_condition(path, model, any_model=True).layers == ("transformer.h.0.mlp.c_proj",)
    assert len(selfcond.load_condition(write_vector(path, {1: FIRST}, "llama"), tiny_model("mistral"))) == 32


def test_a_direction_may_be_a_matrix_of_one_row_or_in_half_precision(tmp_path):
    vector = read_control_vector(write_vector(tmp_path / "in.gguf", {1: FIRST[None], 2: SECOND.astype("f2")}))
    np.testing.assert_allclose(list(vector.directions.values()), [FIRST, SECOND], rtol=1e-3)


def test_a_damaged_file_is_refused(tmp_path):
    path = tmp_path / "in.gguf"
    whole = write_vector(path, {1: FIRST}, "llama").read_bytes()
    # This turns the hint into an array of about 2**62 numbers.
    kind = whole.index(b"model_hint") + len("model_hint")
    endless = whole[:kind] + b"\x09" + whole[kind + 1 :]
    for content in [endless, b"text", *(whole[:end] for end in range(0, len(whole), 7))]:
        path.write_bytes(content)
        with pytest.raises(SelfcondError, match=r"damaged|no direction"):
            read_control_vector(path)


def test_the_commands_write_and_read_a_vector(cli, model, tokenizer, tiny_folder, tmp_path):
    saved, out = tmp_path / "saved.parquet", tmp_path / "out.gguf"
    identity = replace(ConditionChecker(model).identity, name=str(tiny_folder))
    shift(positions="reply", identity=identity).save(saved)
    export = "export", "--plain-completion", "--condition"
    assert "--positions all" in cli(*export, saved, "--out", out)[2]
    for strength in (1, 2):  # The second run replaces the first one's file. Neither names the model.
        assert cli(*export, saved, "--out", out, "--positions", "all", "--strength", strength)[0] == 0
    expected = np.zeros(32, np.float32)
    expected[[3, 7]] = 10, -8
    np.testing.assert_array_equal(gguf.GGUFReader(out).tensors[0].data, expected)

    theirs = write_vector(tmp_path / "theirs.gguf", {1: expected / 4})
    before = theirs.read_bytes()
    assert "not overwritten" in cli(*export, out, "--out", theirs)[2] and theirs.read_bytes() == before
    assert "give --model" in cli(*export, theirs, "--out", out)[2]
    on_model = "--model", tiny_folder
    assert "can only add" in cli("export", "--concept", "football", "--out", out, *on_model)[2]
    assert "as --condition" in cli("generate", "--experts", out, "--prompt", "A", *on_model)[2]

    with shifted_blocks(model, {1: expected}):
        tokens = plain_greedy(model, tokenizer("A cat")["input_ids"], 6)
    assert tokens != plain_greedy(model, tokenizer("A cat")["input_ids"], 6)
    greedy = "--prompt", "A cat", "--temperature", 0, "--max-new-tokens", 6, "--out", tmp_path / "t.jsonl"
    for given in ([out], [theirs, "--strength", 4]):
        assert cli("generate", *on_model, "--condition", *given, *greedy)[0] == 0
        assert json.loads((tmp_path / "t.jsonl").read_text())["text"] == tokenizer.decode(tokens)

    assert cli(*export, theirs, *on_model, "--strength", 4, "--out", tmp_path / "folded")[0] == 0
    folded = selfcond.load_model(str(tmp_path / "folded"), device="cpu")[0]
    assert plain_greedy(folded, tokenizer("A cat")["input_ids"], 6) == tokens


def test_evaluate_and_bench_take_another_programs_vector(cli, tiny_folder, tmp_path):
    given = "--model", tiny_folder, "--condition", write_vector(tmp_path / "theirs.gguf", {1: FIRST})
    status, printed, error = cli("evaluate", *given, "--words", "cat", "--texts", 4, "--max-new-tokens", 4)
    assert status == 0 and "plain" in printed, error
    status, _, error = cli("bench", *given, "--quick", *SMALL, "--out", tmp_path / "bench.json")
    assert status == 0 and json.loads((tmp_path / "bench.json").read_text())["units"] == "theirs", error


def test_a_servers_folder_holds_vectors(model, tokenizer, tmp_path):
    selfcond.export_control_vector(model, tokenizer, shift(), tmp_path / "ours.gguf", plain_completion=True)
    write_vector(tmp_path / "theirs.gguf", {1: FIRST})
    (tmp_path / "broken.gguf").write_bytes(b"GGUF")
    with selfcond.Service(model, tokenizer, tmp_path) as service:
        served = service.catalog.condition(parse_condition({"concept": "theirs", "strength": 2}), chat=True)
        assert served.layers == (LAST,) and served.positions == "all"
        np.testing.assert_array_equal(served.shift, 2 * FIRST)
    # The catalog in vLLM cannot run the model.
    broken, ours, theirs = Catalog(tmp_path, ConditionChecker(model)).summaries()
    assert "damaged" in broken["problem"] and "selfcond export" in theirs["problem"] and ours["units"] == 32


def test_a_vector_may_be_added_while_the_server_runs(model, tokenizer, tmp_path):
    with selfcond.Service(model, tokenizer, tmp_path) as service:
        write_vector(tmp_path / "theirs.gguf", {1: FIRST})
        served = service.catalog.condition(parse_condition("theirs"), chat=False)
    np.testing.assert_array_equal(served.shift, FIRST)
