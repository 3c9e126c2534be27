"""Variables for chat templates, reasoning apart from answers, and Mistral's own tokenizer."""

import json
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import selfcond
from selfcond import Request, SelfcondError
from selfcond.generation.reasoning import ReplyFormat, Splitter
from selfcond.model.tokens import reply_openings
from selfcond.serve.detokenizer import Detokenizer, open_ended_tokens
from tests.models import EOS, PETS, tiny_model, tiny_tokenizer
from tests.serve.harness import serving

HI = [{"role": "user", "content": "Hi"}]
SWITCH = "{{ messages[0].content }}{% if enable_thinking is false %}<think></think>{% endif %}{{ extra }}:"
EFFORT = "{{ reasoning_effort | default('medium') }} {{ messages[0].content }}:"
CHANNELS = ["<|channel|>", "<|message|>", "<|end|>", "<|start|>"]
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"
OWN = {
    "start_anchor": "bot:",
    "fields": {
        "thinking": {"open": "<r>", "close": "</r>"},
        "tool_calls": {"open_pattern": r"<call (?P<name>\w+)>", "content": "json", "transform": "{name}"},
        "content": {"close": "</s>"},
    },
}


def make(specials=(), plain=(), template=None, response=None):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(list(specials), special_tokens=True), tokenizer.add_tokens(list(plain))
    tokenizer.chat_template, tokenizer.response_template = template or tokenizer.chat_template, response
    return tokenizer


TOKENIZERS = {
    "tags": make(plain=["<think>", "</think>"]),
    "spelled": make(template=SWITCH),
    "brackets": make(["[THINK]", "[/THINK]"]),
    "channels": make(CHANNELS),
    "own": make(["<r>", "</r>"], response=OWN),
}
REPLIES = [  # tokenizer, prompt, reply, reasoning, answer
    ("tags", "bot:", "<think>\nHm é.\n\nSo.\n</think>\n\nYes 語!", "Hm é.\n\nSo.", "Yes 語!"),
    ("tags", "bot:<think>\n", "Hm.</think> Yes<s>.", "Hm.", "Yes."),
    ("tags", "bot:<think>\n\n</think>\n\n", " Yes. ", "", " Yes. "),
    ("tags", "Is <think> a tag? bot:", "A <think> tag.", "", "A <think> tag."),
    ("tags", "bot:", "<think>Cut o", "Cut o", ""),
    ("spelled", "bot:", " <think>Hm.</think>Yes <th", "Hm.", "Yes <th"),
    ("brackets", "[/INST]", "[THINK]Hm.[/THINK]Yes", "Hm.", "Yes"),
    (
        "channels",
        "<|start|>assistant",
        f"{ANALYSIS}A greeting.{FINAL}A final word",
        "A greeting.",
        "A final word",
    ),
    ("channels", "<|start|>assistant", f"{ANALYSIS}Hm.<|end|><|start|>assistant<|channel|>fi", "Hm.", ""),
    ("channels", "<|start|>assistant", "<|channel|>final<|message|>Hello", "", "Hello"),
    ("channels", "<|start|>assistant", "Hello", "", "Hello"),
    ("own", "<r> bot:", "<r>Hm.</r>\nYes. ", "Hm.", "Yes."),
    ("own", "bot:<r>", "Hm.</r>Yes<call f>{not json", "Hm.", "Yes"),
]


def streamed(tokenizer, prompt, tokens, stops=()):
    request, pieces = Request(prompt, len(tokens), chat=True), []
    splitter = Splitter(ReplyFormat(tokenizer), prompt)
    transcript = Detokenizer(tokenizer, open_ended_tokens(tokenizer), request, stops, splitter)
    for token in tokens:
        if not transcript.finish:
            request.accept(token)
            transcript.advance(len(request.tokens), request.finish)
            pieces.append((transcript.take_reasoning(), transcript.take()))
    return tuple(map("".join, zip(*pieces, strict=True)))


@pytest.mark.parametrize(("name", "prompt", "reply", "reasoning", "answer"), REPLIES)
def test_reasoning_and_answer_come_apart_whole_and_streamed(name, prompt, reply, reasoning, answer):
    tokenizer = TOKENIZERS[name]
    ids = tokenizer.encode(prompt), tokenizer.encode(reply)
    assert ReplyFormat(tokenizer).split(*ids) == streamed(tokenizer, *ids) == (reasoning, answer)


@pytest.mark.parametrize("name", TOKENIZERS)
@settings(max_examples=40)
@given(
    st.lists(
        st.sampled_from(["<think>", "</think>", ANALYSIS, FINAL, "<r>", "</r>", " ", "a", "é"]), min_size=1
    )
)
def test_any_reply_streams_as_it_is_split(name, words):
    tokenizer = TOKENIZERS[name]
    ids = tokenizer.encode("bot:"), tokenizer.encode("".join(words))
    assert ReplyFormat(tokenizer).split(*ids) == streamed(tokenizer, *ids)


def test_a_stop_string_ends_only_the_answer():
    tokenizer = TOKENIZERS["tags"]
    assert streamed(tokenizer, [1], tokenizer.encode("<think>A. B.</think>C. D."), ["."]) == ("A. B.", "C")


def test_a_tokenizer_without_markers_is_not_parsed():
    assert not ReplyFormat(tiny_tokenizer())


@pytest.mark.parametrize(
    ("template", "asked", "prompt"),
    [
        (SWITCH, {}, "Hi:"),
        (SWITCH, {"chat_template_kwargs": {"enable_thinking": False, "extra": 4}}, "Hi<think></think>4:"),
        (SWITCH, {"reasoning_effort": "none"}, "Hi<think></think>:"),
        (SWITCH, {"reasoning_effort": "high"}, "Hi:"),
        (SWITCH, {"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": True}}, "Hi:"),
        (EFFORT, {"reasoning_effort": "low"}, "low Hi:"),
        (EFFORT, {"reasoning_effort": "medium"}, "medium Hi:"),
        ("{{ messages[0].content }}", {"reasoning_effort": "none"}, "Hi"),
    ],
)
def test_variables_reach_the_template(template, asked, prompt):
    tokenizer = make(template=template)
    [found] = selfcond.generate(tiny_model(), tokenizer, [HI], None, 1, details=True, **asked)
    assert tokenizer.decode(found.prompt_tokens) == prompt


@pytest.mark.parametrize(
    ("asked", "says"),
    [
        ({"reasoning_effort": "high"}, "no setting for reasoning"),
        ({"reasoning_effort": "hard"}, "unknown reasoning_effort"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "cannot be set"),
        ({"chat_template_kwargs": {"tokenize": True}}, "cannot be set"),
        ({"chat_template_kwargs": "x"}, "names with their values"),
        ({"chat_template_kwargs": {"n": 0}}, "template refuses"),
        ({"chat_template_kwargs": {"n": 1}, "chat": False}, "only a chat"),
    ],
)
def test_variables_that_cannot_be_honoured_are_refused(asked, says):
    with pytest.raises(SelfcondError, match=says):
        selfcond.generate(
            tiny_model(), make(template="{{ 1 / (n | default(1)) }}"), "Hi", **{"chat": True} | asked
        )


def scripted(tokenizer, script):
    """A model in which each token of the script leads to the next."""
    model, chain = tiny_model("llama", vocab_size=len(tokenizer), hidden_size=288), tokenizer.encode(script)
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight.zero_(), layer.mlp.down_proj.weight.zero_()
        model.model.embed_tokens.weight.copy_(torch.eye(len(tokenizer), 288))
        model.lm_head.weight.zero_()[[*chain[1:], EOS], chain] = 10
    return model


@pytest.mark.parametrize(
    ("judge", "tokens", "presence"),
    [
        ({"max_words": 1}, 12, 1),
        ({"pattern": "^Yes!$"}, 12, 1),
        ({"pattern": "Hm"}, 12, 0),
        ({"pattern": "^[^Y]*$"}, 3, 0),  # The reply is cut before its answer.
    ],
)
def test_a_pattern_or_a_length_judges_the_answer_and_not_the_reasoning(judge, tokens, presence):
    tokenizer = make(["<think>", "</think>"], template=SWITCH)
    model = scripted(tokenizer, ":<think>Hm.</think>Yes!")
    plain = selfcond.Condition.from_entries([], [], [], [])
    options = {"chat": True, "prompts": ["Hi"], "questions": [], "texts": 1, "max_new_tokens": tokens}
    found = selfcond.evaluate(model, tokenizer, plain, **judge, **options)
    assert found.trials["steered"].presences == [presence]


def test_the_library_the_command_and_the_server_agree(cli, tmp_path):
    tokenizer = make(["<think>", "</think>"], template=SWITCH)
    model = scripted(tokenizer, ":<think>Hm.</think>Yes!")
    [found] = selfcond.generate(model, tokenizer, [HI], details=True)
    assert (found.reasoning, found.text, len(found.tokens)) == ("Hm.", "Yes!", 9)

    model.save_pretrained(saved := tmp_path / "model"), tokenizer.save_pretrained(saved)
    selfcond.find_experts(model, tokenizer, PETS).save(table := tmp_path / "pets.parquet")
    arguments = ["generate", "--model", saved, "--experts", table, "-k", 0, "--chat", "--prompt", "Hi"]
    printed = cli(*arguments, "--out", tmp_path / "texts.jsonl")[1]
    assert "Prompt: Hi\nReasoning: Hm.\nReply (seed 0): Yes!" in printed
    assert json.loads((tmp_path / "texts.jsonl").read_text())["reasoning"] == "Hm."
    long = json.dumps({"extra": "a" * 234})  # it fits, unless the empty thought is added
    assert cli(*arguments[:-1], "H", "--chat-template-kwargs", long)[0] == 0
    assert "context" in cli(*arguments, "--chat-template-kwargs", long, "--reasoning-effort", "none")[2]

    with serving(model, tokenizer, tmp_path, chat_template_kwargs={"extra": "abc"}) as server:
        create = server.openai.chat.completions.create
        reply = create(model="tiny", messages=HI)
        message = reply.choices[0].message
        assert (message.reasoning_content, message.reasoning, message.content) == ("Hm.", "Hm.", "Yes!")
        deltas = [c.choices[0].delta.to_dict() for c in create(model="tiny", messages=HI, stream=True)]
        joined = ["".join(delta.get(key, "") for delta in deltas) for key in ("reasoning_content", "content")]
        assert joined == ["Hm.", "Yes!"]
        off = create(model="tiny", messages=[*HI, message.model_dump(), *HI], reasoning_effort="none")
        bare = create(model="tiny", messages=HI, extra_body={"chat_template_kwargs": {"extra": ""}})
        assert [r.usage.prompt_tokens for r in (reply, off, bare)] == [6, 8, 3]


def test_mistrals_own_tokenizer_chats_and_serves(tmp_path):
    import mistral_common as package

    tiny_model("mistral", vocab_size=131072, eos_token_id=2).save_pretrained(tmp_path)
    shutil.copy(f"{package.__path__[0]}/data/tekken_240911.json", tmp_path / "tekken.json")
    model, tokenizer = selfcond.load_model(str(tmp_path))
    messages = [{"role": "user", "content": "Say [INST]"}]  # a user's text is never a control token
    [found] = selfcond.generate(model, tokenizer, [messages], None, 8, details=True, reasoning_effort="none")
    assert list(found.prompt_tokens) == tokenizer.apply_chat_template(messages)["input_ids"]
    assert reply_openings(tokenizer) == (found.prompt_tokens[-1:],)
    with pytest.raises(SelfcondError, match="refuses"):
        selfcond.generate(model, tokenizer, [[*HI, {"role": "assistant", "content": "Yes"}]])
    with serving(model, tokenizer, tmp_path) as server:
        asked = {"model": "tiny", "messages": messages, "max_tokens": 8, "seed": 0, "top_logprobs": 2}
        chunks = server.openai.chat.completions.create(**asked, stream=True)
        assert "".join(chunk.choices[0].delta.content for chunk in chunks) == found.text
        assert server.ask("/v1/models")[1]["data"][0]["chat"] and server.text(prompt="Hi")
