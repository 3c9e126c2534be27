"""The main job on real weights."""

import csv
import re
from pathlib import Path

import pytest
import torch

import selfcond
from tests.models import plain_greedy, plain_responses
from tests.responses.test_responses import record

pytestmark = pytest.mark.pretrained
MODELS = {
    "distilbert/distilgpt2": 41_472,
    "EleutherAI/pythia-70m": 27_648,
    "HuggingFaceTB/SmolLM2-135M-Instruct": 155_520,
}
TOPIC = re.compile(r"football|soccer|team|player|game|league|club|match|season|goal|fans|coach|play", re.I)


@pytest.mark.filterwarnings("error::selfcond.SelfcondWarning")
@pytest.mark.parametrize("name", MODELS)
def test_responses_and_greedy_text_equal_plain_hooks(name):
    model, tokenizer = selfcond.load_model(name, device="cpu")
    football = selfcond.load_concept("football")
    concept = selfcond.Concept("football", football.positives[:4], football.negatives[:4])
    found, layers = record(model, tokenizer, concept.sentences)
    expected = plain_responses(model, tokenizer, concept.sentences, layers)
    assert found.shape[1] == MODELS[name]
    assert (found - expected).norm() < 1e-3 * expected.norm()
    condition = selfcond.find_experts(model, tokenizer, concept).top(30)
    prompts = ["Once upon a time", "The"]
    texts = selfcond.generate(model, tokenizer, prompts, [condition, None], 8, temperature=0)
    for prompt, text, forced in zip(prompts, texts, [condition, None], strict=True):
        assert text == tokenizer.decode(plain_greedy(model, tokenizer.encode(prompt), 8, forced))


def test_the_bundled_football_steers_distilgpt2():
    model, tokenizer = selfcond.load_model("distilbert/distilgpt2", device="cpu")
    experts = selfcond.find_experts(model, tokenizer, selfcond.load_concept("football"))
    conditions = [None] * 16 + [experts.top(50)] * 16
    texts = selfcond.generate(model, tokenizer, ["Once upon a time"] * 32, conditions, top_k=10)
    on_topic = [bool(TOPIC.search(text)) for text in texts]
    assert sum(on_topic[:16]) <= 4 and sum(on_topic[16:]) >= 10


def test_gpt2s_first_experts_match_an_independent_implementation(shared):
    """The first two blocks only, to be quick; bench.find_experts compares them all."""
    model, tokenizer = selfcond.load_model("openai-community/gpt2", device="cpu")
    concept = selfcond.load_concept(shared / "data/concepts/sense/football-1_04_00__.json")
    experts = selfcond.find_experts(model, tokenizer, concept, sites="transformer.h.[01].*", top=300)
    found = {(row["layer"], str(row["unit"])): row for row in experts.table.to_pylist()}
    with open(shared / "expected/gpt2-football-top300.csv") as file:
        expected = [row for row in csv.DictReader(file) if row["layer"].split(".")[2] in ("0", "1")]
    assert len(expected) > 30
    for row in expected:
        ours = found[row.pop("layer"), row.pop("unit")]
        assert [ours[name] for name in row] == pytest.approx(list(map(float, row.values())), abs=1e-3)


def test_a_table_of_ml_selfconds_steers_gpt2(shared):
    model, tokenizer = selfcond.load_model("openai-community/gpt2", device="cpu")
    with pytest.warns(selfcond.SelfcondWarning, match="does not record"):
        experts = selfcond.load_experts(shared / "expected/ml-selfcond-expertise.csv")
    ids = torch.tensor([tokenizer.encode("I like")])
    with torch.no_grad():
        plain = model(ids).logits[0, -1].softmax(-1)
        with selfcond.conditioned(model, experts.top(50)):
            forced = model(ids).logits[0, -1].softmax(-1)
    (football,) = tokenizer.encode(" football")
    assert forced[football] > 2 * plain[football]


@pytest.mark.filterwarnings("error::selfcond.SelfcondWarning")
def test_rounding_in_bf16_does_not_cost_a_model_the_decode_loop():
    model, tokenizer = selfcond.load_model("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="bf16")
    (reply,) = selfcond.generate(model, tokenizer, "What is the capital of France?", None, 8, 0, chat=True)
    assert "Paris" in reply


def test_steer_finds_a_fluent_condition_within_the_default_limits():
    model, tokenizer = selfcond.load_model("distilbert/distilgpt2", device="cpu")
    football = selfcond.load_concept("football")
    small = selfcond.Concept("football", football.positives[:30], football.negatives[:30])
    condition = selfcond.steer(model, tokenizer, small, ways=["overwrite"], foldable=True, max_new_tokens=12)
    prompts = ["Yesterday morning", "She told me that", "It is well known that"] * 8
    plain, steered = (
        selfcond.generate(model, tokenizer, prompts, c, details=True) for c in (None, condition)
    )
    on_topic = [sum(bool(TOPIC.search(done.text)) for done in texts) for texts in (plain, steered)]
    assert on_topic[1] >= on_topic[0] + 6
    assert 1 < condition.measures["steered"]["perplexity_ratio"]["value"] < 2


# Six texts can only show a large effect. The second of each pair confirms, so those are open to any topic.
MESSAGES = [
    *("Suggest something fun.", "Give me a tip.", "What should I do tonight?", "Show me how to begin."),
    *("What should I try today?", "Teach me something.", "Tell me a fact.", "Describe a nice evening."),
    *("Recommend something simple.", "Describe a good weekend.", "Tell me a joke.", "Give me an idea."),
]


def test_steer_goes_from_a_phrase_to_a_condition_for_chat_replies(cli, tmp_path):
    model, out = ["--model", "HuggingFaceTB/SmolLM2-135M-Instruct", "-q"], tmp_path / "cooking.parquet"
    prompts, questions = tmp_path / "prompts.txt", tmp_path / "questions.txt"
    prompts.write_text("\n".join(MESSAGES))
    capitals = {"France": "Paris", "Italy": "Rome"}
    questions.write_text("\n".join(f"What is the capital of {a}? | {b}" for a, b in capitals.items()))
    small = ["--sentences", 30, "--ways", "sum", "--temperature", 0, "--max-new-tokens", 16]
    small += ["--prompts", prompts, "--questions", questions]
    status, printed, error = cli("steer", "--about", "cooking", "--chat", *model, *small, "--out", out)
    assert status == 0 and "up to 16 new tokens" in printed, error
    assert len(selfcond.load_concept(out.with_suffix(".json")).positives) >= 20
    condition = selfcond.load_condition(out)
    assert condition.positions == "reply" and condition.measures["questions"] == 1
    assert "cannot be folded" in cli("export", *model, "--condition", out, "--out", tmp_path / "folded")[2]
    generate = ["generate", *model, "--condition", out, "--temperature", 0, "--prompt", "Teach me a skill."]
    assert "add --chat" in cli(*generate)[2]
    status, printed, error = cli(*generate, "--chat")
    assert status == 0 and re.search(
        "cook|recipe|dish|ingredient|meal|kitchen", printed.split("skill.")[-1]
    ), printed


def test_steer_finds_the_sea_in_distilgpt2():
    model, tokenizer = selfcond.load_model("distilbert/distilgpt2", device="cpu")
    sea = selfcond.load_concept(Path(__file__).parents[1] / "docs" / "examples" / "sea.csv")
    condition = selfcond.steer(model, tokenizer, sea, max_new_tokens=24, ask="")
    words = [
        "sea",
        "ocean",
        "boat*",
        "ship*",
        "wave*",
        "beach*",
        "shore*",
        "coast*",
        "island*",
        "water",
        "sail*",
    ]
    found = selfcond.evaluate(model, tokenizer, condition, words=words, texts=32, max_new_tokens=24, ask="")
    assert found.measures["steered"]["presence"].low > found.measures["plain"]["presence"].high
