"""What follows each row's position must stay right when a step is replayed."""

import pytest

import selfcond
from selfcond import Condition, Request, Sampling
from tests.conformance.families import LONG, build
from tests.models import plain_greedy

SMALL = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}  # for the interpreter
CHANGES = {
    "Phi-3, long context": {
        "hidden_size": 16,
        "original_max_position_embeddings": 6,
        "rope_parameters": LONG,
    },
    "LFM2": {"num_hidden_layers": 2},
}


@pytest.mark.filterwarnings("ignore::selfcond.SelfcondWarning")
@pytest.mark.parametrize("name", CHANGES)
def test_on_the_pretend_gpu(name, pretend_gpu):
    model, plain = (build(name, **SMALL | CHANGES[name]) for _ in range(2))
    site = f"model.layers.{len(model.model.layers) - 1}.self_attn.{'out' if name == 'LFM2' else 'o'}_proj"
    condition = Condition.from_entries([site], [3], [0.0], [2.0])
    requests = [Request([7, 8, 9, 3, 1], 4, condition, Sampling(0)), Request([5], 4, None, Sampling(0))]
    with selfcond.open_engine(model.to("cuda"), max_rows=2, longest=16) as engine:
        list(engine.run(requests))
    assert [r.tokens for r in requests] == [plain_greedy(plain, r.prompt, 4, r.condition) for r in requests]
    assert name == "LFM2" or any(graph.replays for graph in pretend_gpu.graphs)
