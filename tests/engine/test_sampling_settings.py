"""Penalties, biases and log-probabilities, against a plain pass of the model for each token."""

import json
from collections import Counter
from dataclasses import replace

import pytest
import torch

import selfcond
from selfcond import Request, Sampling, SelfcondError
from tests.models import PETS, plain_hooks, tiny_model

PROMPT = [(7 * i) % 200 for i in range(45)]


@pytest.fixture(scope="module")
def experts(tokenizer):
    return selfcond.find_experts(tiny_model(), tokenizer, PETS)


def plain_logits(model, ids, condition=None, first=0):
    with plain_hooks(model, condition, first), torch.no_grad():
        return model(torch.tensor([ids]), use_cache=False).logits[0]


def assert_logprobs(found, logits, tokens, alternatives):
    logprobs = logits.log_softmax(-1)
    assert [own.token for own in found] == list(tokens)
    assert [own.logprob for own in found] == pytest.approx(logprobs[range(len(tokens)), tokens], abs=2e-4)
    for own, best in zip(found, logprobs, strict=True):
        values, ids = best.topk(alternatives)
        assert [token for token, _ in own.top] == ids.tolist()
        assert [value for _, value in own.top] == pytest.approx(values, abs=2e-4)


def test_penalties_and_biases_follow_openais_formula_row_by_row(tokenizer):
    model, rows = tiny_model(), [(0, 0, None), (1.5, 0, None), (0, 0.4, {}), (-0.5, 0.7, {3: 6.0, 9: 4})]
    presence, frequency, biases = zip(*rows, strict=True)
    settings = {"presence_penalty": presence, "frequency_penalty": frequency, "logit_bias": biases}
    found = selfcond.generate(
        model, tokenizer, [PROMPT] * 4, None, 20, 0, **settings, details=True, stop_tokens=[]
    )
    for completion, (once, each, bias) in zip(found, rows, strict=True):
        logits = plain_logits(model, [*PROMPT, *completion.tokens])[len(PROMPT) - 1 : -1]
        for step, own in enumerate(logits):
            for token, count in Counter(completion.tokens[:step]).items():
                own[token] -= once + each * count
            for token, amount in (bias or {}).items():
                own[token] += amount
        assert logits.argmax(1).tolist() == list(completion.tokens)
    assert len({completion.tokens for completion in found}) == 4


def test_min_p_of_1_is_greedy(tokenizer):
    sampled = selfcond.generate(tiny_model(), tokenizer, ["Hi"] * 3, None, 12, [0, 2, 2], min_p=[0, 1, 0])
    assert sampled[0] == sampled[1] != sampled[2]


@pytest.mark.filterwarnings("ignore:.*slower")
@pytest.mark.parametrize("family", ["gpt2", "gemma2", "bloom"])
def test_logprobs_are_the_conditioned_models_before_any_rule(tokenizer, family):
    model = tiny_model(family)
    experts = selfcond.find_experts(model, tokenizer, PETS)
    cases = [(None, 0), (experts.top(20), 0), (replace(experts.top(20), skip_first=True), 1)]
    sampling = Sampling(0.7, 5, presence_penalty=1, logit_bias={4: 3}, top_logprobs=3, echo=True)
    requests = [Request(PROMPT, new, condition, sampling) for new in (5, 0) for condition, _ in cases]
    quiet = Request(PROMPT, 5, None, Sampling(0.7, 5, presence_penalty=1, logit_bias={4: 3}))
    with selfcond.open_engine(model) as engine:
        engine.prefill_tokens = 37  # prompts are cut, and share steps with rows that decode
        list(engine.run([quiet, *requests]))
    assert (quiet.tokens, quiet.logprobs, quiet.prompt_logprobs) == (requests[0].tokens, [], [])
    for request, (condition, first) in zip(requests, cases * 2, strict=True):
        ids = [*PROMPT, *request.tokens]
        assert (len(request.tokens), request.finish) == (request.max_new_tokens, "length")
        logits = plain_logits(model, ids, condition, first)[:-1]
        assert_logprobs(request.prompt_logprobs + request.logprobs, logits, ids[1:], 3)


@pytest.mark.parametrize(
    ("positions", "forced_tokens", "chat"),
    [("reply", None, False), ("prompt", None, False), ("all", 2, False), (None, None, True)],
)
def test_echo_refuses_a_condition_that_depends_on_where_the_reply_starts(
    tokenizer, experts, positions, forced_tokens, chat
):
    model, condition = tiny_model(), experts.top(20).with_positions(positions, forced_tokens=forced_tokens)
    with pytest.raises(SelfcondError, match="where the reply starts"):
        selfcond.generate(model, tokenizer, "The cat", condition, 0, echo=True, chat=chat)
    plain, off, everywhere = selfcond.generate(
        model,
        tokenizer,
        ["The cat"] * 3,
        [None, condition.with_strength(0), condition.with_positions("all")],
        0,
        echo=True,
        chat=chat,
    )
    scores = [[own.logprob for own in done.prompt_logprobs] for done in (plain, off, everywhere)]
    assert scores[1] == pytest.approx(scores[0], abs=1e-4) != scores[2]


def test_logprobs_of_a_reply_are_those_under_its_reply_condition(tokenizer, experts):
    model, condition = tiny_model(), experts.top(20, positions="reply")
    [done] = selfcond.generate(model, tokenizer, [PROMPT], condition, 5, top_logprobs=3, stop_tokens=[])
    logits = plain_logits(model, [*PROMPT, *done.tokens], condition, len(PROMPT) - 1)
    assert_logprobs(list(done.logprobs), logits[len(PROMPT) - 1 : -1], list(done.tokens), 3)


def test_echo_gives_the_perplexity_up_to_the_context_length(tokenizer, experts):
    model, texts, condition = tiny_model(), [[5], [5, 6], list(range(256))], experts.top(20)
    found = selfcond.generate(model, tokenizer, texts, condition, 0, echo=True)
    assert [(c.text, c.logprobs, len(c.prompt_logprobs)) for c in found] == [("", (), n) for n in (0, 1, 255)]
    losses = [-torch.tensor([own.logprob for own in c.prompt_logprobs]).mean() for c in found[1:]]
    expected = selfcond.perplexities(model, texts[1:], condition=condition)
    assert torch.stack(losses).exp().tolist() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ({"max_new_tokens": 0}, "max_new_tokens"),
        ({"min_p": 1.1}, "min_p"),
        ({"presence_penalty": float("nan")}, "presence_penalty"),
        ({"logit_bias": {"5": 1}}, "token id"),
        ({"logit_bias": {258: 1}}, "vocabulary"),
        ({"logit_bias": 5}, "map token ids"),
        ({"logprobs": 3}, "top_logprobs"),
        ({"top_logprobs": 21}, "top_logprobs"),
    ],
)
def test_a_bad_setting_is_named(tokenizer, settings, says):
    with pytest.raises(SelfcondError, match=says):
        selfcond.generate(tiny_model(), tokenizer, "Hi", **settings)


def test_only_logprobs_make_a_gpu_step_wait_again(pretend_gpu):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    rules = {"presence_penalty": 1, "frequency_penalty": 1, "min_p": 0.1, "logit_bias": {4: 3}}
    kinds = [(Sampling(**rules), 1), (Sampling(**rules, top_logprobs=2, echo=True), 2)]
    with selfcond.open_engine(tiny_model("llama", **sizes).to("cuda"), max_rows=1, longest=8) as engine:
        requests = [Request([1, 2], 3, None, sampling) for sampling, _ in kinds]
        for request, (_, waits) in zip(requests, kinds, strict=True):
            engine.submit(request)
            engine.step(), engine.step()
            with pretend_gpu.watch() as seen:
                engine.step()
            assert len(seen.syncs) == waits
    ids = [1, 2, *requests[0].tokens]
    logits = plain_logits(tiny_model("llama", **sizes), ids)[:-1]
    assert_logprobs(requests[1].prompt_logprobs + requests[1].logprobs, logits, ids[1:], 2)


def test_the_command_passes_them_on(cli, tiny_folder, tokenizer, experts, tmp_path):
    experts.save(table := tmp_path / "pets.parquet")
    arguments = ["generate", "--model", tiny_folder, "--experts", table, "-k", 9, "--prompt", "Hi"]
    arguments += ["--min-p", 0.1, "--presence-penalty", 1, "--frequency-penalty", 0.5, "--top-logprobs", 2]
    assert "--out" in cli(*arguments)[2]
    out = tmp_path / "texts.jsonl"
    for _ in range(2):  # it may replace its own file
        assert cli(*arguments, "--logit-bias", "7=4", "--out", out)[0] == 0
    settings = {"min_p": 0.1, "presence_penalty": 1, "frequency_penalty": 0.5, "logit_bias": {7: 4}}
    [expected] = selfcond.generate(tiny_model(), tokenizer, "Hi", experts.top(9), **settings, top_logprobs=2)
    row = json.loads(out.read_text())
    assert row["text"] == expected.text and len(row["logprobs"][0]["top"]) == 2
    assert [own["logprob"] for own in row["logprobs"]] == pytest.approx(
        [e.logprob for e in expected.logprobs]
    )


def test_generate_takes_a_sampling_for_all_rows_or_for_each(tokenizer):
    model, prompts = tiny_model(), [PROMPT[:5], PROMPT[5:9]]

    def generate(**arguments):
        return selfcond.generate(model, tokenizer, prompts, None, 6, details=True, **arguments)

    warm, greedy = Sampling(2.0, min_p=0.01), Sampling(0, logprobs=True)
    assert generate(sampling=warm) == generate(temperature=2.0, min_p=0.01) != generate(temperature=0)
    by_row = generate(sampling=[warm, greedy])
    assert by_row == generate(temperature=[2.0, 0], min_p=[0.01, None], logprobs=[False, True])
    assert by_row == generate(sampling=warm, temperature=[None, 0], logprobs=[False, True])
    with pytest.raises(SelfcondError, match="2 prompts but 1 of sampling"):
        generate(sampling=[warm])
    with pytest.raises(SelfcondError, match="sampling is of type dict"):
        generate(sampling={"top_k": 3})
    with pytest.raises(TypeError, match="unexpected keyword argument 'topk'"):
        generate(topk=3)
