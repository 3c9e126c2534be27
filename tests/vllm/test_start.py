"""What is proved or refused when an engine starts."""

import pytest
from vllm.engine.arg_utils import EngineArgs
from vllm.exceptions import VLLMValidationError
from vllm.model_executor.layers.linear import QKVParallelLinear

from selfcond import SelfcondError
from selfcond.vllm import worker as hooks
from tests.vllm.offline import forcing_of, generate, run, run_all_kinds, started
from tests.vllm.sample import Sample, prompt


def with_single_sites(root, family):
    sample = Sample.tiny(root, family)
    for leaf in ("q_proj", "k_proj", "up_proj", "o_proj"):
        sample.put(leaf, sample.scattered(0, [name for name in sample.sites if name.endswith(leaf)]))
    return sample


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    return with_single_sites(tmp_path_factory.mktemp("qwen3"), "qwen3")


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"enable_lora": True}, "LoRA"),
        ({"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}, "speculative decoding"),
        ({"kv_transfer_config": {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}}, "KV connector"),
        ({"pipeline_parallel_size": 2}, "pipeline parallelism"),
    ],
)
def test_an_untested_feature_is_refused_by_name(sample, options, name):
    with pytest.raises(SelfcondError, match=name):
        EngineArgs(str(sample.path), dtype="float32", **options).create_engine_config()


@pytest.mark.parametrize("part", ["_after_forward", "overwrite_merged_"])
def test_it_does_not_start_with_dead_hooks(sample, monkeypatch, part):
    monkeypatch.setattr(hooks, part, lambda *args: None)
    with pytest.raises(SelfcondError, match="probe changed nothing"), started(sample):
        pass


def test_it_does_not_start_when_the_probe_gives_nan(sample, monkeypatch):
    monkeypatch.setattr(hooks, "overwrite_merged_", lambda z, *args: z.fill_(float("nan")))
    with pytest.raises(SelfcondError, match="NaN or infinity"), started(sample):
        pass


@pytest.mark.filterwarnings("ignore::selfcond.SelfcondWarning")
def test_it_starts_with_routers_as_its_only_sites(tmp_path):
    sample = Sample.tiny(tmp_path, "qwen3_moe")
    routers = [name for name, site in sample.sites.items() if site.kind == "router"]
    sample.put("routers", sample.scattered(0, routers))
    with started(sample, {"SELFCOND_SITES": ",".join(routers)}) as llm:
        run(llm, sample, [prompt(6)] * 2, ["routers", None], max_tokens=2)


def test_sites_that_are_left_out_or_reordered_are_refused(sample, monkeypatch):
    forward = QKVParallelLinear.forward

    def reordered(self, x):
        z, bias = forward(self, x)
        z[:, :64] = z[:, :64].flip(1)  # the queries
        return z, bias

    with monkeypatch.context() as patch:
        patch.setattr(QKVParallelLinear, "forward", reordered)
        with started(sample, {"SELFCOND_SITES": "*.q_proj,*.k_proj,*.up_proj"}) as llm:
            patch.undo()
            assert len(forcing_of(llm).hooks) == 2 * 2
            run(llm, sample, [prompt(6)] * 2, ["k_proj", "up_proj"])
            for name, why in [("o_proj", "SELFCOND_SITES leaves out"), ("q_proj", "another order")]:
                with pytest.raises(VLLMValidationError, match=f"{name}, which .*{why}"):
                    generate(llm, [prompt(6)], [name])


@pytest.mark.slow
@pytest.mark.parametrize(("family", "starts"), [("qwen3", ["*.o_proj", "*"]), ("llama", ["*"])])
def test_compiled_code_is_forced_even_after_a_start_with_other_hooks(tmp_path, family, starts):
    sample, keys = with_single_sites(tmp_path, family), set()
    for sites in starts:
        with started(sample, {"SELFCOND_SITES": sites}, enforce_eager=False) as llm:
            config = llm.llm_engine.vllm_config
            assert config.compilation_config.mode and config.compilation_config.backend == "inductor"
            keys.add(repr(config.compile_factors()))
            run(llm, sample, [prompt(6)], ["o_proj"])
            if sites == "*":
                run_all_kinds(llm, sample)
    assert len(keys) == len(starts)
