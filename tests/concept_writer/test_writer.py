"""Concepts that a chat model writes, and samples of existing ones."""

import json
import re
from collections import Counter

import pytest

import selfcond
from selfcond import SelfcondError
from selfcond.concept_writer import drafts as drafting
from selfcond.concept_writer.prompts import SentencePrompt, make_prompts, other_subjects
from selfcond.concept_writer.running import filter_drafts
from selfcond.concepts.building import Plan
from selfcond.concepts.checking import check_concept
from tests.models import tiny_model, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::selfcond.SelfcondWarning")


@pytest.fixture
def scripted(monkeypatch, tokenizer):
    """In place of a model's tokens: a sentence that names the request's subject, and then more text."""

    def complete(model, requests, progress):
        for number, request in enumerate(requests):
            asked = tokenizer.decode(request.prompt)
            subject = re.search(r"(?:about|memory of|opinion of) (.*?)(?: in one sentence)?\.\n", asked)[1]
            request.max_new_tokens = 200  # a token is a byte here
            for token in tokenizer.encode(
                f" saw {subject} on day {number}{'0' * (number % 9)}. And then more."
            ):
                if not request.finish:
                    request.accept(token)
            assert request.finish == "stop"

    monkeypatch.setattr(drafting, "complete", complete)


def test_a_written_concept_is_an_ordinary_file_marked_as_such(scripted, tokenizer, tmp_path):
    model, path = tiny_model(), tmp_path / "c.json"
    concept = selfcond.write_concept(model, tokenizer, " kites/x\n", path, plan=Plan(40, 60))
    assert selfcond.load_concept(path) == concept and concept.name == "kites_x"
    assert concept.group == "model-written" and "model-labelled" in concept.source
    assert len(concept.positives) == 40 and 45 <= len(concept.negatives) <= 60  # matching may cost a few
    assert ["kites" in text for text in concept.sentences] == list(concept.labels)
    assert not any("And then" in text for text in concept.sentences)
    assert not check_concept(concept).length_is_confound
    with pytest.raises(SelfcondError, match="exists"):
        selfcond.write_concept(model, tokenizer, "kites", path)
    assert selfcond.load_concept(path) == concept


def test_the_command_writes_a_file_for_each_phrase(scripted, cli, tiny_folder, tmp_path):
    shared = "--model", tiny_folder, "--out", tmp_path / "set", "--positives", 30, "--negatives", 30, "-q"
    status, out, _ = cli("concepts", "about", "kites", "old maps", *shared)
    assert status == 0 and "model-written" in out
    assert sorted(path.name for path in (tmp_path / "set").iterdir()) == ["kites.json", "old maps.json"]
    for phrases, message in [
        (["Kites"], "--replace"),
        (["a", "A"], "each once"),
        (["?"], "cannot be the subject"),
    ]:
        status, _, error = cli("concepts", "about", *phrases, *shared)
        assert status == 1 and message in error


def test_a_model_that_cannot_write_is_refused(tokenizer, tmp_path):
    with pytest.raises(SelfcondError, match="usable sentences"):
        selfcond.write_concept(tiny_model(), tokenizer, "kites", tmp_path / "c.json", plan=Plan(20, 20))
    assert not list(tmp_path.iterdir())
    plain = tiny_tokenizer()
    plain.chat_template = None
    with pytest.raises(SelfcondError, match="chat model as the writer"):
        selfcond.write_concept(tiny_model(), plain, "kites")


def test_a_model_that_thinks_is_asked_to_go_on_with_its_answer(monkeypatch):
    thinker, prompts = tiny_tokenizer(), []
    thinker.chat_template = thinker.chat_template.replace("assistant:", "assistant: <think>")
    monkeypatch.setattr(
        drafting, "complete", lambda _, rows, progress: prompts.extend(r.prompt for r in rows)
    )
    drafting.draft(tiny_model(), thinker, [SentencePrompt("kites", "Write.", "The old")], 0, False)
    assert thinker.batch_decode(prompts) == ["<s>user: Write.\nassistant: The old"]


def test_both_classes_get_the_same_forms_and_openings():
    own, others = make_prompts(["dog"], 200, 3), make_prompts(other_subjects("walking the dog"), 200, 3)
    forms = [[(prompt.request[:16], prompt.opening) for prompt in part] for part in (own, others)]
    assert forms[0] == forms[1] and len(set(forms[0])) > 40
    subjects = Counter(prompt.subject for prompt in others)
    assert max(subjects.values()) <= 3 and "dogs" not in subjects and "the sea" in subjects


def test_filtering_drops_repeats_strays_and_subjects_that_are_too_near():
    meant = [f"We fry food in pan {n}." for n in range(20)]
    others = [(f"subject {n % 10}", f"We go to town {n} by bus.") for n in range(40)]
    drafts = [("cooking", text) for text in [*meant, meant[0].upper(), "We go to town.", ""]] + others
    drafts += [("diners", f"They fry food {n}.") for n in "abc"] + [("diners", "Go to town by bus.")]
    positives, negatives = filter_drafts(
        "cooking", [*drafts, ("subject 1", "We go to town by bus, cooking.")]
    )
    assert sorted(map(str.lower, positives)) == sorted(map(str.lower, meant))
    assert sorted(negatives) == sorted(text for _, text in others)


@pytest.mark.parametrize(
    "reply",
    ["Here is a sentence about it.", "We went to the market and", "It is **very** good to eat.", "Yes."],
)
def test_replies_that_are_no_plain_sentence_are_dropped(reply):
    assert not drafting.is_plain(reply, "food")
    assert drafting.is_plain("The judge gave a long sentence.", "prison sentences")


def test_a_sample_is_smaller_and_matched_in_length(cli, tmp_path):
    positives = [f" yes {n}" + " a" * (20 + n % 10) for n in range(200)]
    negatives = [f"no {n}" + " b" * (n % 35) for n in range(900)]
    whole = tmp_path / "long.json"
    whole.write_text(
        json.dumps({"source": "mine", "sentences": {"positive": positives, "negative": negatives}})
    )
    assert check_concept(selfcond.load_concept(whole)).length_is_confound
    status, _, error = cli(
        "concepts", "sample", whole, "football", "--positives", 60, "--out", tmp_path / "set"
    )
    assert status == 0, error
    sample = selfcond.load_concept(tmp_path / "set" / "long.json")
    assert len(sample.positives) == 60 and 200 <= len(sample.negatives) <= 250 and "mine" in sample.source
    assert {*sample.positives} < {*positives} and {*sample.negatives} < {*negatives}
    assert not check_concept(sample).length_is_confound
    assert "model-written" in selfcond.load_concept(tmp_path / "set" / "football.json").source
    before = whole.read_bytes()
    assert cli("concepts", "sample", whole, "--out", tmp_path, "--replace")[0] == 1
    assert whole.read_bytes() == before
