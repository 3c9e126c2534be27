"""Every family, from its checkpoint to its export, against plain hooks a row at a time."""

import json
import re
import warnings
from collections import defaultdict
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import selfcond
from selfcond import Capacity, Condition, Request, Sampling
from selfcond.export.writing import export
from selfcond.model.anatomy import has_dynamic_rope, rope_switch
from tests.conformance import plain
from tests.conformance.families import FAMILIES
from tests.models import PETS, snapshot

CLOSE = {"atol": 2e-3, "rtol": 1e-3}


@cache
def documented():
    """family -> (loop, sites beyond the linear layers), from the table in the docs."""
    text = (Path(__file__).parents[2] / "docs" / "reference.md").read_text()
    rows = re.findall(r"^\| (.+?) \| (fast|own cache) \| (.+?) \|", text, re.MULTILINE)
    return {name: (loop, more) for names, loop, more in rows for name in names.split("; ")}


def prompt(length):
    return np.random.default_rng(length).integers(0, 256, length).tolist()


def everywhere(experts, seed, positions):
    """Two units of every site: one overwritten, and one scaled and shifted."""
    rng, widths = np.random.default_rng(seed), defaultdict(int)
    for layer in experts.table["layer"].to_pylist():
        widths[layer] += 1
    entries = [
        (layer, unit, scale, rng.normal())
        for layer, width in sorted(widths.items())
        for unit, scale in zip(rng.permutation(width), (0.0, 0.5), strict=False)
    ]
    return Condition.from_entries(*zip(*entries, strict=True), positions=positions)


@pytest.fixture(scope="module")
def rows(experts):
    """(prompt, condition, its first position). They end before, across and past the windows and switches."""
    return [
        (prompt(45), everywhere(experts, 0, "all"), 0),
        (prompt(1), None, 0),
        (prompt(21), everywhere(experts, 1, "reply"), 20),
        (prompt(14), everywhere(experts, 2, "reply"), 13),
    ]


def test_the_docs_list_these_families():
    assert documented().keys() == FAMILIES.keys()


def test_the_language_models_units_are_ranked(family, model, experts, tokenizer):
    table = experts.table.sort_by([("layer", "ascending"), ("unit", "ascending")])
    layers = sorted(set(table["layer"].to_pylist()))
    expected = plain.responses(model, [tokenizer.encode(text) for text in PETS.positives], layers)
    np.testing.assert_allclose(table["on_mean"], torch.cat([z.mean(0) for z in expected.values()]), **CLOSE)
    assert not any("vis" in name for name in (*layers, *experts.skipped))
    routed = {name.removesuffix(".experts") for name in experts.skipped if name.endswith(".experts")}
    assert bool(routed) == (documented()[family][1] != "none")
    for name in routed:
        assert {name, f"{name}.experts"} & set(layers)
        assert {f"{name}.gate", f"{name}.router", f"{name}.router.proj"} & set(layers)


def test_each_row_gets_its_own_logits_a_token_a_step(family, model, rows):
    before, seen = snapshot(model), defaultdict(list)
    lengths = 3, 6, 2, 5
    requests = [Request(ids, n, c, Sampling(0)) for (ids, c, _), n in zip(rows, lengths, strict=True)]
    with (
        warnings.catch_warnings(record=True, action="always") as caught,
        selfcond.open_engine(model, max_rows=4, longest=64, capacity=Capacity()) as engine,
    ):
        sample = engine.sampler.sample

        def note(logits, batch):
            for request, row in zip(batch, logits, strict=True):
                seen[request, len(request.tokens)] = row.clone()  # after a prompt's last chunk
            return sample(logits, batch)

        engine.sampler.sample = note
        is_fast = not any("slower" in str(warning.message) for warning in caught)
        if is_fast:
            engine.prefill_tokens = 32
        for request in requests:
            engine.submit(request)
        running = []
        while not engine.idle:
            engine.step()
            running.append(engine.running)
    assert snapshot(model) == before
    if family != "Falcon" or hasattr(model.transformer.h[0].self_attention, "scaling"):  # not in 5.17
        assert is_fast == (documented()[family][0] == "fast")
    if not is_fast:  # one batch, which finished rows leave
        assert running == [4, 3, 2, 2, 1, 0] and engine.batching.can_drop_rows
    for request, (ids, condition, first) in zip(requests, rows, strict=True):
        count = len(request.tokens)
        found = torch.stack([seen[request, step] for step in range(count)])
        # Under long RoPE, a text's length changes the logits of its early tokens too.
        for end in range(1, count + 1) if rope_switch(model) else [count]:
            expected = plain.logits(model, ids + request.tokens[: end - 1], condition, first)
            kept = 1 if rope_switch(model) else count
            torch.testing.assert_close(found[end - kept : end], expected[-kept:], **CLOSE)


def test_a_padded_batch_in_model_generate(family, model, rows):
    if rope_switch(model) and not has_dynamic_rope(
        model
    ):  # transformers chooses for a whole batch by its longest row
        rows = [row for row in rows if len(row[0]) > rope_switch(model)]
    if family.startswith("Llama 4"):  # and it counts padding towards this attention temperature
        rows = [(prompt(21), condition, min(first, 1) * 20) for _, condition, first in rows]
    width = max(len(ids) for ids, _, _ in rows)
    batch = torch.tensor([[-1] * (width - len(ids)) + ids for ids, _, _ in rows], device=model.device)
    with selfcond.conditioned(model, [condition for _, condition, _ in rows], capacity=Capacity()):
        output = model.generate(
            input_ids=batch.abs(),
            attention_mask=(batch >= 0).long(),
            max_new_tokens=2,
            do_sample=False,
            eos_token_id=None,
            output_logits=True,
            return_dict_in_generate=True,
        )
    found = torch.stack(output.logits, 1)
    for row, (ids, condition, first) in enumerate(rows):
        expected = plain.logits(model, [*ids, int(output.sequences[row, width])], condition, first)
        torch.testing.assert_close(found[row], expected[-2:], **CLOSE)


def test_an_export_is_the_whole_checkpoint_with_the_condition(model, experts, folder, tokenizer, tmp_path):
    condition, out = experts.aura(), tmp_path / "out"
    before = snapshot(model)
    export(model, tokenizer, condition, out, plain_completion=True)
    assert snapshot(model) == before
    exported, _ = selfcond.load_model(str(out), device=str(model.device), dtype="fp32")
    exported.set_attn_implementation(model.config._attn_implementation)
    expected = plain.logits(model, prompt(21), condition)
    torch.testing.assert_close(plain.logits(exported, prompt(21)), expected, **CLOSE)
    assert {path.name for path in out.iterdir()} == {path.name for path in folder.iterdir()}
    old, new = (json.loads((path / "config.json").read_text()) for path in (folder, out))
    assert (old["model_type"], old["architectures"]) == (new["model_type"], new["architectures"])
    old, new = (load_file(path / "model.safetensors") for path in (folder, out))
    assert old.keys() == new.keys()
    assert all(torch.equal(old[name], new[name]) for name in old if "vis" in name)
