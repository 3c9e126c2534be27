"""`vllm serve`, through OpenAI's client."""

import random
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.vllm.sample import BAD, KINDS, Sample, as_argument
from tests.vllm.server import ask, serving

pytestmark = pytest.mark.filterwarnings("ignore::selfcond.SelfcondWarning")
# The second has what only several ranks show: copied heads, shards, and a shared expert's partial sums.
SERVERS = [("llama", 1), pytest.param(("qwen2_moe", 2), marks=pytest.mark.slow)]
TEXTS = [
    "Hi",
    "A cat",
    "This opening is longer than one cache block, so",
    "This opening is longer than one cache block.",
]


@pytest.fixture(scope="module", params=SERVERS, ids="{0[0]}-{0[1]}".format)
def served(request, tmp_path_factory):
    (family, ranks), root = request.param, tmp_path_factory.mktemp("server")
    sample = Sample.tiny(root, family)
    with serving(
        sample.path, sample.folder, root, f"--tensor-parallel-size={ranks}", fast=ranks == 1
    ) as client:
        yield client, sample
    print(f"largest error of a log-probability: {sample.error:.1e}")


def test_every_kind_of_condition(served):
    client, sample = served

    def send(number, given):
        chat = bool(number % 2)
        return (
            *ask(client, "Hi", chat, vllm_xargs=given and {"condition": as_argument(given)})[:3],
            given,
            chat,
        )

    with ThreadPoolExecutor(len(KINDS)) as pool:
        for answer in list(pool.map(send, range(len(KINDS)), KINDS)):
            sample.check(*answer)


@pytest.mark.parametrize("served", SERVERS[:1], indirect=True, ids=["llama-1"])
def test_500_mixed_requests_of_which_a_tenth_are_bad(served):
    client, sample = served
    rng = random.Random(0)
    cases = [(rng.choice(TEXTS), rng.random() < 0.5, rng.choice(KINDS), None) for _ in range(450)]
    cases += [(rng.choice(TEXTS), rng.random() < 0.5, *bad) for bad in BAD * 5]
    rng.shuffle(cases)

    def send(case):
        text, chat, given, _ = case
        try:
            return ask(
                client, text, chat, vllm_xargs=None if given is None else {"condition": as_argument(given)}
            )
        except openai.BadRequestError as error:
            return error

    with ThreadPoolExecutor(48) as pool:
        answers = list(pool.map(send, cases))
    for (_, chat, given, problem), answer in zip(cases, answers, strict=True):
        if problem:
            assert problem in answer.message and answer.param == "condition"
            assert str(sample.folder.parent) not in answer.message
        else:
            sample.check(*answer[:3], given, chat)


def test_a_condition_may_come_as_it_does_to_selfcond_serve(served):
    client, sample = served
    given = {"concept": "pets", "k": 7}
    sample.check(*ask(client, "Hi", True, condition=given)[:3], given, chat=True)
    sample.check(*ask(client, "Hi", False, model="served:pets")[:3], "pets")
    with pytest.raises(openai.BadRequestError, match="two conditions"):
        ask(client, "Hi", False, model="served:pets", condition="shift")


def test_echo_scores_the_prompt_under_the_condition_or_is_refused(served):
    client, sample = served
    options = {"prompt": [5, 6, 7, 8], "echo": True, "logprobs": 0, "max_tokens": 0, "temperature": 0}
    (choice,) = client.completions.create(model="served:scattered", **options).choices
    sample.check([5], [6, 7, 8], choice.logprobs.token_logprobs[1:], "scattered", greedy=False)
    sample.put("for-replies", sample.saved["scattered"].with_positions("reply"))
    for stream in (False, True):
        with pytest.raises(openai.BadRequestError, match="where the reply starts"):
            client.completions.create(model="served:for-replies", stream=stream, **options)
    with pytest.raises(openai.BadRequestError, match="where the reply starts"):
        ask(client, "Hi", True, model="served:scattered", prompt_logprobs=0)
    assert client.completions.create(model="served:for-replies", **options | {"logprobs": None}).choices


def test_the_responses_route_is_a_chat(served):
    client, _ = served
    body = {"vllm_xargs": {"condition": "scattered"}}
    reply = client.responses.create(
        model="served", input="Hi", temperature=0, max_output_tokens=6, extra_body=body
    )
    assert reply.output_text == ask(client, "Hi", True, max_tokens=6, **body)[3]
    assert reply.output_text != ask(client, "Hi", True, max_tokens=6)[3]


def test_a_refusal_comes_before_a_stream_and_beam_search_is_refused(served):
    create = served[0].completions.create
    with pytest.raises(openai.BadRequestError, match="no concept"):
        create(model="served", prompt="Hi", stream=True, extra_body={"vllm_xargs": {"condition": "absent"}})
    with pytest.raises(openai.BadRequestError, match="beam search"):
        create(model="served", prompt="Hi", extra_body={"condition": "pets", "use_beam_search": True})
