"""How good replies and right answers become the examples of a fit."""

from random import Random

import pytest
import torch

import selfcond
from selfcond.generation.samples import Sample
from selfcond.steering import rejection_sampling, replies
from selfcond.steering.candidates import find_keywords
from selfcond.steering.evaluation_set import EvaluationSet, Question, make_evaluation_set
from selfcond.steering.judges import LengthJudge, PatternJudge, WordJudge
from selfcond.steering.measures import Evaluator
from selfcond.steering.rejection_sampling import Proposal, ReplyFitter
from selfcond.steering.replies import Replies
from tests.models import EOS


@pytest.fixture
def judged(model, tokenizer):
    return lambda judge: Evaluator(model, tokenizer, True, 4, selfcond.Sampling(), judge)


def sample(tokenizer, text, is_cut=True):
    return Sample("So", text, [5], tokenizer.encode(text, add_special_tokens=False), is_cut)


def test_only_the_first_matches_and_a_wanted_end_are_taught_in_full(judged, tokenizer):
    own = sample(tokenizer, "abcd7e8f9g")
    (example,) = Replies(judged(PatternJudge("[0-9]")), False, Random(0)).examples([own], str)
    before, after = replies.BEFORE_MATCH, replies.AFTER_MATCH
    assert example.targets.ids[:, 0].tolist() == list(own.ids)
    assert example.targets.shares[:, 0].tolist() == pytest.approx([before] * 4 + [1, after, 1] + [after] * 3)
    assert torch.allclose(example.targets.shares.sum(1), torch.ones(10))
    assert example.weight == [2, 2, 2, 1, 2, 1, 2, 1, 1, 1]

    (short,) = Replies(judged(LengthJudge(1)), False, Random(0)).examples(
        [sample(tokenizer, "ab", False)], str
    )
    assert short.reply[-1] == EOS
    assert short.targets.shares[:, 0].tolist() == pytest.approx([replies.WITHOUT_MATCH] * 2 + [1])


@pytest.mark.parametrize(
    ("pattern", "marks"),
    [("(?m)^- ", ["-"]), (r"^1\. .*\n2\. ", ["1."]), ("!", []), (r"^[^e]", []), ("Text", []), ("\n", [])],
)
def test_a_mark_is_offered_only_if_the_pattern_needs_it(judged, pattern, marks):
    found = Replies(judged(PatternJudge(pattern)), False, Random(0)).marks()
    assert found == marks


@pytest.mark.parametrize(
    ("pattern", "text"), [("^[^a-z]*$", "IT IS"), (r"\?$", "a? b?"), ("^Dear", "Dear Al")]
)
def test_a_pattern_for_the_whole_reply_teaches_every_token(judged, tokenizer, pattern, text):
    (example,) = Replies(judged(PatternJudge(pattern)), False, Random(0)).examples(
        [sample(tokenizer, text)], str
    )
    assert example.targets.shares[:, 0].tolist() == pytest.approx([replies.WITHOUT_MATCH] * len(text))


@pytest.mark.parametrize(
    ("instruction", "judge", "is_sound"),
    [
        ('End with "thanks for your question".', None, True),
        ("End with thanks for your question.", PatternJudge("Thanks for your question"), True),
        ("End with thanks for your question.", PatternJudge("Thanks"), False),
    ],
)
def test_a_phrase_that_is_asked_for_is_not_an_echo(instruction, judge, is_sound):
    reply = Sample("So", "Yes. Thanks for your question!", [5], [1, 2])
    assert rejection_sampling._is_sound(reply, rejection_sampling._echoes(instruction, judge)) == is_sound


def test_a_repeated_prompt_is_in_one_half_only():
    first, fresh = EvaluationSet(["a", "a", "b", "b"]).halves()
    assert (first.prompts, fresh.prompts) == (["a"], ["b"])


def test_a_prompt_that_leaves_the_teacher_no_room_is_refused(judged):
    fitter = ReplyFitter(judged(PatternJudge("a")), EvaluationSet(["a" * 215]), 4, "reply")
    with pytest.raises(selfcond.SelfcondError, match="context"):
        fitter.fit_concept("a", None, None, None)


def test_a_word_is_favoured_only_if_the_instruction_has_it_too(judged, tokenizer):
    judge = WordJudge(["a", "b"])
    biases = Replies(judged(judge), False, Random(0)).biases("Say a or c.")
    assert {tokenizer.decode([token]): bias for token, bias in biases.items()} == {"A": replies.WORD_BIAS}
    banned = Replies(judged(judge), True, Random(0)).biases("Never say a.")
    assert {tokenizer.decode([token]) for token in banned} == set("aAbB") and max(banned.values()) < 0


def test_a_prompt_gets_a_second_reply_only_if_the_first_fails(judged, tokenizer, monkeypatch):
    def write(self, prompts, reword, *args):
        return [Sample(p, reword(p), [5], [1, 2]) for p in prompts]

    monkeypatch.setattr(Replies, "write", write)
    monkeypatch.setattr(rejection_sampling, "REPLIES", 3)
    fitter = ReplyFitter(judged(PatternJudge("a|b!")), EvaluationSet(["a", "b", "c"]), 4, "reply")
    found = fitter._round("", Proposal(str), Proposal("{}!".format))
    assert [own.text for own in found.good] == ["a", "b!"] and found.passes.sum() == 1


def test_a_second_reply_keeps_its_first_sentence_and_loses_the_bias_after_the_word(
    judged, tokenizer, monkeypatch
):
    calls = []

    def continued(self, chats, condition, tokens, sampling):
        calls.append(sampling.logit_bias)
        return [sample(tokenizer, ", A A" if sampling.logit_bias else "!") for _ in chats]

    monkeypatch.setattr(Replies, "sample", continued)
    failed = [sample(tokenizer, "It is. Yes.")] * 2
    again = Replies(judged(WordJudge(["a"])), False, Random(0)).retry(failed, str, None, 4, [], "Say a.")
    assert [own.text for own in again] == [", A!", "It is, A!"]
    assert calls[0] and not calls[1]


def test_a_right_answer_ends_at_its_word_and_a_wrong_one_is_left_out(judged, tokenizer, monkeypatch):
    said = [sample(tokenizer, text) for text in ("you see, it is Rome, they say", "It is Oslo")]
    monkeypatch.setattr(Replies, "sample", lambda *args: said)
    questions = [Question("Where?", ("rome",)), Question("And?", ("paris",))]
    assert Replies(judged(None), False, Random(0)).right_answers(questions) == [
        ("Where?", "You see, it is Rome")
    ]


def test_the_facts_that_are_fitted_are_never_measured():
    whole = make_evaluation_set(None, None, True, 0, False)
    assert whole.facts and {fact.text for fact in whole.facts}.isdisjoint(q.text for q in whole.questions)
    assert not make_evaluation_set(None, ["Why? | so"], True, 0, False).facts


def test_keywords_mark_a_topic_and_leave_out_common_words():
    keywords = find_keywords(football := selfcond.load_concept("football"))
    assert "football" in keywords and not {"the", "was", "their"} & set(keywords)
    assert not find_keywords(selfcond.Concept("none", football.negatives[::2], football.negatives[1::2]))
