"""Quantised weights, a real model, an export, and the benchmark."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

import selfcond
from selfcond.export.writing import export
from tests.vllm.offline import SMALL as OPTIONS
from tests.vllm.offline import forcing_of, run_all_kinds, started
from tests.vllm.sample import Sample
from tests.vllm.server import ask, serving

pytestmark = pytest.mark.slow
REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FP8 = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "ignore": ["lm_head"],
    "config_groups": {
        "all": {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "float", "strategy": "channel"}}
    },
}


def test_tables_of_the_original_apply_to_fp8_weights(tmp_path):
    sample = Sample.tiny(tmp_path, "qwen3")
    stored = dict(sample.model.state_dict())
    for name, site in sample.sites.items():
        weight = site.module.weight.data
        scale = weight.abs().amax(1, keepdim=True) / 448
        small = (weight / scale).to(torch.float8_e4m3fn)
        stored |= {f"{name}.weight": small, f"{name}.weight_scale": scale}
        weight.copy_(small.float() * scale)  # plain hooks run on the same rounded weights
    save_file(stored, sample.path / "model.safetensors", {"format": "pt"})
    config = sample.path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": FP8}))
    with started(sample) as llm:
        assert llm.llm_engine.vllm_config.quant_config and forcing_of(llm).refused == {}
        run_all_kinds(llm, sample)


def test_the_benchmark(tmp_path, cli, monkeypatch):
    monkeypatch.setenv("VLLM_ON_CPU_FAST", "1")
    sample, out = Sample.tiny(tmp_path, "qwen3"), tmp_path / "bench.json"
    sizes = "--batch", 4, "--conditions", 1, 4, "-k", 9, "--new-tokens", 2, "--rounds", 2
    given = "--model", sample.path, "--experts", sample.folder / "pets.parquet", "--out", out
    status, printed, _ = cli(
        "bench", "--engine", "vllm", "--vllm-options", json.dumps(OPTIONS), *given, *sizes
    )
    rows = json.loads(out.read_text())["rows"]
    assert status == 0 and "over no plugin" in printed
    ways = [("no plugin", 0), ("idle", 0), ("forcing", 1), ("forcing", 4)]
    assert [(row["way"], row["conditions"]) for row in rows] == ways


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    sample = Sample(tmp_path_factory.mktemp("real"), *selfcond.load_model(REAL))
    experts = selfcond.find_experts(sample.model, sample.tokenizer, selfcond.load_concept("football"))
    sample.put("football", replace(experts, tuned={"chat": 100, "completion": 50}))
    return sample


@pytest.mark.pretrained
def test_a_real_model_with_real_experts(real, tmp_path):
    question, texts = "What should I do this weekend?", []
    with serving(REAL, real.folder, tmp_path) as client:
        for given in (None, "football"):
            *numbers, text = ask(
                client, question, True, max_tokens=24, vllm_xargs=given and {"condition": given}
            )
            real.check(*numbers, given, chat=True)
            texts.append(text)
    print(texts, f"largest error of a log-probability: {real.error:.1e}")
    assert texts[0] != texts[1]


@pytest.mark.pretrained
def test_an_export_needs_no_plugin(real, tmp_path):
    condition = real.condition("football", chat=False)
    export(real.model, real.tokenizer, condition, tmp_path / "exported", plain_completion=True)
    with serving(tmp_path / "exported", None, tmp_path) as client:
        *numbers, text = ask(client, "Once upon a time", False, max_tokens=24)
    real.check(*numbers, "football")
    print(text, f"largest error of a log-probability: {real.error:.1e}")
