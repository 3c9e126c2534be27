"""Each form that vLLM gives a model, against plain hooks."""

import pytest

from tests.vllm.offline import forcing_of, run_all_kinds, started
from tests.vllm.sample import Sample

pytestmark = pytest.mark.filterwarnings("ignore::selfcond.SelfcondWarning")
SLOW = [
    pytest.param(family, marks=pytest.mark.slow) for family in ("mixtral", "qwen2_moe", "phi3", "gpt_neox")
]


@pytest.mark.parametrize("family", ["qwen3", "gpt2", "qwen3_moe", *SLOW])
def test_every_kind_of_condition(tmp_path, family):
    sample = Sample.tiny(tmp_path, family)
    with started(sample) as llm:
        forcing = forcing_of(llm)
        assert forcing.refused == {}
        assert len(forcing.hooks) == 2 * (7 if family == "qwen2_moe" else 4)  # its shared expert has three
        run_all_kinds(llm, sample)
