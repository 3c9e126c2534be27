"""Streamed text against the library's decoding of the same tokens."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from selfcond.engine.request import Request
from selfcond.generation.prompts import decode_after
from selfcond.serve.detokenizer import Detokenizer, open_ended_tokens
from tests.models import tiny_tokenizer

WORDS = ["a", "b", "ab", " ", " a", "\n", "é", "語", "🙂", "<s>"]


def sentencepiece_like():
    """As Llama 2's: a token for each byte that it lacks, and no space at the start of a text."""
    pieces = ["<s>", "a", "b", "ab", "▁", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    core = Tokenizer(
        models.BPE({p: i for i, p in enumerate(pieces)}, [("▁", "a"), ("a", "b")], byte_fallback=True)
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    core.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>"), "▁"


@pytest.fixture(
    scope="module", params=[lambda: (tiny_tokenizer(), " "), sentencepiece_like], ids=["bytes", "spm"]
)
def kit(request):
    tokenizer, space = request.param()
    spelled = {word: tokenizer(word.replace(" ", space))["input_ids"] for word in WORDS}
    return tokenizer, open_ended_tokens(tokenizer), spelled


def stream(kit, tokens, stops=(), chat=False, stride=1, **options):
    """The pieces, `stride` tokens at a time, and the detokenizer."""
    tokenizer, open_ended, spelled = kit
    request = Request(spelled["a"], len(tokens), chat=chat)
    detokenizer, pieces = Detokenizer(tokenizer, open_ended, request, stops, **options), []
    for token in tokens:
        if not detokenizer.finish:
            request.accept(token)
            if request.finish or not len(request.tokens) % stride:
                detokenizer.advance(len(request.tokens), request.finish)
                pieces.append(detokenizer.take())
    return pieces, detokenizer


@settings(max_examples=300)
@given(
    words=st.lists(
        st.tuples(st.sampled_from(WORDS), st.sampled_from([4, 4, 4, 1, 2])), min_size=1, max_size=12
    ),
    stops=st.lists(st.text("ab \n語", min_size=1, max_size=3), max_size=2),
    chat=st.booleans(),
    stride=st.integers(1, 7),
)
def test_pieces_join_to_the_librarys_text_up_to_the_first_stop(kit, words, stops, chat, stride):
    tokenizer, _, spelled = kit
    tokens = [token for word, kept in words for token in spelled[word][:kept]]  # some characters are cut
    request = Request(spelled["a"], len(tokens), chat=chat)
    for token in tokens:
        request.accept(token)
        text = decode_after(tokenizer, [] if request.chat else request.prompt, request.tokens)
        if found := [text.index(stop) for stop in stops if stop in text]:
            text, request.finish = text[: min(found)], "stop"
            break
    pieces, detokenizer = stream(kit, tokens, stops, chat, stride)
    assert ("".join(pieces), detokenizer.finish, detokenizer.tokens) == (
        text,
        request.finish,
        len(request.tokens),
    )


def test_no_character_is_split(kit):
    words = ["é", "a", "🙂", "語", "b", "語", "a"]
    pieces, _ = stream(kit, [token for word in words for token in kit[2][word]])
    assert "".join(pieces) == "".join(words) and len(list(filter(None, pieces))) >= 3


def test_only_a_possible_stop_is_held_back(kit):
    pieces, detokenizer = stream(kit, [kit[2][letter][0] for letter in "baaabb"], ["aab"])
    assert (pieces, detokenizer.finish) == (["b", "", "", "a", ""], "stop")
    pieces, detokenizer = stream(kit, [kit[2][letter][0] for letter in "abaa"], ["aab"])
    assert (pieces, detokenizer.finish) == (["", "ab", "", "aa"], "length")


@pytest.mark.parametrize("stride", [1, 2, 5])
@pytest.mark.parametrize(
    ("stops", "text"),
    [
        (["\n<s>"], "b"),
        (["<s>b"], "b\na"),
        (["a<s>b", "s>"], "b\n"),
        (["<s><s>a"], "b\nab"),
        (["<s>é"], None),
    ],
)
def test_a_stop_string_may_spell_a_special_token_among_text(kit, stops, text, stride):
    words = ["b", "\n", "<s>", "a", "<s>", "b", "<s>", "<s>", "a", "b"]
    tokens, specials = [t for word in words for t in kit[2][word]], {kit[0].bos_token_id: "<s>"}
    pieces, detokenizer = stream(kit, tokens, stops, stride=stride, specials=specials)
    assert ("".join(pieces), detokenizer.finish) == ((text, "stop") if text else ("b\nabab", "length"))


def test_a_continued_message_keeps_the_space_before_its_next_word(kit):
    assert "".join(stream(kit, kit[2][" a"], chat=True, continues=True)[0]) == " a"
