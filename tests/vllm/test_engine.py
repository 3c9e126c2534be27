"""One Llama engine with little room for conditions and cache, so that both run out."""

import pytest
from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError

from tests.vllm.offline import (
    BLOCK,
    check,
    core_of,
    forcing_of,
    generate,
    params,
    run,
    run_all_kinds,
    started,
)
from tests.vllm.sample import BAD, Sample, prompt

REPLY = {"concept": "scattered", "positions": "reply"}
STAGED = [REPLY, {"concept": "shift", "positions": "all"}]


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    return Sample.tiny(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture(scope="module")
def llm(sample):
    with started(sample, {"SELFCOND_UNITS": "600"}, num_gpu_blocks_override=13) as llm:
        yield llm


def cached(llm, sample, ids, given, **options):
    return run(llm, sample, [ids], [given], **({"max_tokens": 2} | options))[0].num_cached_tokens // BLOCK


def test_every_kind_of_condition(llm, sample):
    assert len(forcing_of(llm).hooks) == 2 * 4
    run_all_kinds(llm, sample)


def test_cached_blocks_are_shared_only_where_the_state_is_the_same(llm, sample):
    ids = prompt(2 * BLOCK + 6, 100)
    assert cached(llm, sample, ids, "scattered") == 0
    assert cached(llm, sample, ids, None) == 0
    assert cached(llm, sample, ids, "pets") == 0
    assert cached(llm, sample, ids, "scattered") == 2
    assert cached(llm, sample, ids, REPLY) == 2  # the plain model's
    assert cached(llm, sample, ids, {"concept": "scattered", "positions": "prompt"}) == 2
    assert cached(llm, sample, ids, {"concept": "scattered", "skip_first": True}) == 0


@pytest.mark.parametrize(
    ("given", "blocks"),
    [("scattered", 2), (REPLY, 1), ({"concept": "scattered", "forced_tokens": 1}, 1), (STAGED, 1)],
    ids=["all", "reply", "limited", "staged"],
)
def test_a_second_turn_does_not_get_state_that_was_forced_otherwise(llm, sample, given, blocks):
    llm.reset_prefix_cache()
    ids = prompt(2 * BLOCK - 3, 200)
    ids += run(llm, sample, [ids], [given], max_tokens=6)[0].outputs[0].token_ids + prompt(4)
    assert cached(llm, sample, ids, given) == blocks
    cached(llm, sample, ids, None)


def test_a_replaced_table_is_used_at_once_and_gets_no_old_state(llm, sample):
    ids = prompt(BLOCK + 3, 300)
    for seed in (1, 2):
        sample.put("changing", sample.scattered(seed))
        assert cached(llm, sample, ids, "changing") == 0
    (sample.folder / "changing.parquet").unlink()
    with pytest.raises(VLLMValidationError, match="no concept 'changing'"):
        generate(llm, [ids], ["changing"])


def test_preempted_requests_come_back_under_their_conditions(llm, sample):
    def preemptions():
        return sum(metric.value for metric in llm.get_metrics() if metric.name == "vllm:num_preemptions")

    before, conditions = preemptions(), [REPLY, "pets", None, REPLY | {"forced_tokens": 4}, "shift"] * 2
    run(llm, sample, [prompt(BLOCK - 4, 400 + i) for i in range(10)], conditions, max_tokens=10)
    assert preemptions() > before


def test_each_of_several_samples_is_forced(llm, sample):
    outputs = generate(llm, [prompt(9)] * 2, ["scattered", REPLY], n=3, temperature=1.0, seed=0)
    check(sample, outputs, ["scattered", REPLY], greedy=False)
    assert len({tuple(text.token_ids) for text in outputs[0].outputs}) == 3


def test_conditions_wait_for_room_and_the_tables_stay_put(llm, sample):
    conditions = [{"concept": "pets", "k": 350 + i} for i in range(4)] + [None, "pets"]
    run(llm, sample, [prompt(5)] * 6, conditions, max_tokens=2)
    forcing = forcing_of(llm)
    assert all(hook.tables is forcing.bank.on(forcing.slots.device) for hook in forcing.hooks.values())


def test_a_chat_gets_its_tuned_k_and_only_its_reply_forced(llm, sample):
    conditions = ["pets", {"concept": "pets", "k": 9, "positions": "all"}, None]
    chats = [[{"role": "user", "content": "Hi"}]] * 3
    check(sample, llm.chat(chats, list(map(params, conditions)), use_tqdm=False), conditions, chat=True)


@pytest.mark.parametrize("positions", ["all", "reply", "prompt"])
def test_a_saved_condition_keeps_its_positions_in_a_completion_and_in_a_chat(llm, sample, positions):
    sample.put("placed", sample.saved["scattered"].with_positions(positions))
    wanted = [{"concept": "scattered", "positions": positions}]
    check(sample, generate(llm, [prompt(7)], ["placed"], max_tokens=2), wanted)
    chat = [{"role": "user", "content": "Hi"}]
    check(sample, llm.chat(chat, params("placed", max_tokens=2), use_tqdm=False), wanted, chat=True)


def test_a_prompt_is_scored_under_the_condition_or_refused(llm, sample):
    ids, given = prompt(BLOCK + 4, 500), {"concept": "scattered", "skip_first": True}
    (output,) = generate(llm, [ids], [given], max_tokens=1, prompt_logprobs=0)
    scores = [step[token].logprob for token, step in zip(ids[1:], output.prompt_logprobs[1:], strict=True)]
    sample.check(ids[:1], ids[1:], scores, given, greedy=False)
    sample.put("for-replies", sample.saved["scattered"].with_positions("reply"))
    for refused in (
        "for-replies",
        STAGED,
        REPLY,
        REPLY | {"positions": "prompt"},
        given | {"forced_tokens": 2},
    ):
        with pytest.raises(VLLMValidationError, match="where the reply starts"):
            generate(llm, [ids], [refused], prompt_logprobs=0)
    with pytest.raises(VLLMValidationError, match="where the reply starts"):
        llm.chat([{"role": "user", "content": "Hi"}], params("pets", prompt_logprobs=0), use_tqdm=False)


@pytest.mark.parametrize(("given", "message"), [*BAD, ({"concept": "pets", "k": 601}, "room for 600")])
def test_a_bad_condition_is_refused(llm, given, message):
    with pytest.raises(VLLMValidationError, match=message):
        generate(llm, [prompt(3)], [given])


def test_the_engine_refuses_what_passes_the_frontend(llm):
    def submit(arguments, resumable=False, **options):
        given = {"type": "token", "prompt_token_ids": [1, 2]}, SamplingParams(extra_args=arguments, **options)
        request = llm.llm_engine.input_processor.process_inputs(
            "id", *given, ("generate",), resumable=resumable
        )
        core_of(llm).preprocess_add_request(request)

    with pytest.raises(VLLMValidationError, match="no concept"):
        submit({"condition": "absent"})
    with pytest.raises(VLLMValidationError, match="set by the server itself"):
        submit({"selfcond_spans": ["0", 0, 9]})
    with pytest.raises(VLLMValidationError, match="where the reply starts"):
        submit({"condition": REPLY}, prompt_logprobs=0)
    with pytest.raises(VLLMValidationError, match="streamed in"):
        submit({"condition": "pets"}, resumable=True)
