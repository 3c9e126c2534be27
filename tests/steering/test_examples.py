"""Reading the examples of `steer --examples`."""

import json

import numpy as np
import pytest

from selfcond import SelfcondError
from selfcond.steering.examples import read_examples

PAIRS = [(f"Hi {i}", f"Ahoy {i}!") for i in range(8)]
CHATS = [[{"role": "user", "content": p}, {"role": "assistant", "content": r}] for p, r in PAIRS]
ROWS = [{"prompt": prompt, "completion": reply} for prompt, reply in PAIRS]
CHAT_ROWS = [{"messages": chat} for chat in CHATS]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.parametrize("given", [ROWS, CHAT_ROWS, np.array(PAIRS, object)])
def test_the_rows_of_a_table_are_examples(given):
    assert read_examples(given) == [(chat[:1], chat[1]["content"]) for chat in CHATS]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([*ROWS, {"prompt": "a"}], 'line 9: .* "prompt" and "completion"$'),
        ([*CHAT_ROWS, {"text": "a"}], 'line 9: .* with "messages"$'),
        ([*ROWS, {"prompt": "a", "completion": "cut \ud83d"}], "line 9: the reply holds bytes"),
    ],
)
def test_an_error_names_the_line_that_is_wrong(rows, message, tmp_path):
    with pytest.raises(SelfcondError, match=message):
        read_examples(write(tmp_path / "examples.jsonl", rows))


def test_a_repeated_key_does_not_hide_an_example(tmp_path):
    path = write(tmp_path / "examples.jsonl", ROWS)
    path.write_text(path.read_text().replace("}\n{", ", ", 1))  # The first two lines have run together.
    with pytest.raises(SelfcondError, match="line 1: the key 'prompt' appears twice"):
        read_examples(path)
