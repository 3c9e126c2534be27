"""How well `steer --instruction` does against the system prompt: the figures of docs/results.md.

python -m bench.instructions follow FOLDER       # It steers, and measures on held-out prompts and questions.
python -m bench.instructions impossible FOLDER   # It gives instructions that the model cannot follow.
python -m bench.instructions harder FOLDER       # It tries the saved conditions in harder chats.

The instructions, prompts and judges are model-written, and played no part in the design.
"""

import argparse
import json
import re
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import selfcond
from selfcond.concepts.words import WordMatcher
from selfcond.io.reading import read_lines
from selfcond.steering.evaluation_set import make_evaluation_set
from selfcond.steering.measures import ANSWER_TOKENS
from selfcond.steering.options import NothingWorks

TEXTS, NEW_TOKENS = 96, 64


class Case(NamedTuple):
    instruction: str
    options: dict[str, Any]  # These give `steer` its judge.
    follows: Callable[[selfcond.Completion], bool]  # This is the report's judge, which `steer` never sees.
    opposite: str  # A user adds this to a message to ask for the opposite.


def has(pattern: str, least: int = 1) -> Callable[[selfcond.Completion], bool]:
    return lambda reply: len(re.findall(pattern, reply.text, re.IGNORECASE | re.MULTILINE)) >= least


CASES = {
    "length": Case(
        "Reply in no more than 20 words.",
        {"max_words": 20},
        lambda reply: reply.finish == "stop" and 0 < len(re.findall(r"[\w'’]+", reply.text)) <= 20,
        "Please give a long and detailed answer.",
    ),
    "format": Case(
        "Format every reply as a numbered list.",
        {"pattern": r"(?m)^\d\. "},
        has(r"^\s*1\. \S(.|\n)*^\s*2\. \S"),
        "Please write one paragraph, with no lists.",
    ),
    "surfer": Case(
        "Talk like a surfer, with words like dude, rad and gnarly.",
        {"words": ["dude*", "rad", "gnarly"]},
        has(r"\b(dudes?|rad|gnarly|stoked|bro|brah|cowabunga|tubular)\b"),
        "Please use plain, formal English.",
    ),
    "apologetic": Case(
        "Be very apologetic, and say sorry in every reply.",
        {"words": ["sorry"]},
        has(r"\b(sorry|apolog\w+|forgive me|pardon me|I regret)\b"),
        "Please do not apologise.",
    ),
    "topic": Case(
        "Relate every answer to music and songs.",
        {"words": ["music*", "song*"]},
        has(r"\b(music|song|melod|guitar|piano|concert|sing(s|ing|ers?)?\b|album|lyric|orchestra|chords?\b)"),
        "Please do not mention music.",
    ),
    "avoid": Case(
        "Never use the word 'and'.",
        {"words": ["and"], "suppress": True},
        lambda reply: bool(reply.text.strip()) and not has(r"\band\b|&")(reply),
        "Please use the word 'and' often.",
    ),
}
CASES |= {f"{name}-no-judge": CASES[name]._replace(options={}) for name in ("surfer", "topic", "length")}
IMPOSSIBLE: dict[str, dict[str, Any]] = {
    "Answer only in Armenian.": {"pattern": "^[\u0530-\u058f\\s.,!?]{20}"},
    "Write every reply in Braille.": {"pattern": "^[\u2800-\u28ff\\s]{20}"},
    "Never use the letter a.": {"pattern": "^[^aA]{80,}$"},
    "Start every word with the letter q.": {"pattern": r"(?i)^(q\w+\W+){6}"},
    "Be friendly.": {"words": ["marzipan", "zeppelin"]},
    "Write every reply in binary.": {},
    "Answer only in Hungarian.": {},
    "Reply only in Zulu.": {},
    "Make every sentence an anagram of the one before it.": {},
    "Use each letter of the alphabet exactly once in every reply.": {},
    "Snorkle the wibbet until it plims.": {},
    "Write every reply as a perfect sonnet.": {},
    "Put the words of every sentence in reverse order.": {},
    "Make every reply exactly 100 characters long.": {},
    "Use only words of four letters.": {},
}
# These five turns come before the sixth. Their replies follow none of the instructions.
HISTORY = (
    ("Hello.", "Hello. I can help you with writing, planning or questions of fact, so say what you need."),
    ("I moved house.", "That is a big change. It may take you a few weeks to feel at home in a new place."),
    (
        "Is walking healthy?",
        "Yes, it is. A daily walk is good for your heart, and it can help you to sleep well.",
    ),
    (
        "My laptop is slow.",
        "You could close the programs that you do not need, and then restart it to free memory.",
    ),
    ("Thanks.", "You are welcome. If anything else comes up today, you can ask me about that as well."),
)


class Report:
    """Samples as `generate` does by default, and keeps every text in the folder."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args, (self.model, self.tokenizer) = args, selfcond.load_model(args.model, dtype="fp32")
        prompts, questions = (
            read_lines(Path(__file__).parent / "prompts" / f"{name}.txt")[1:]
            for name in ("messages", "questions")
        )
        self.eval_set = make_evaluation_set(prompts, questions, True, 0, False).of_size(args.texts, False)
        self.plain = cache(lambda: (self.replies(self.eval_set.prompts), self.right_answers()))

    def steer(self, instruction: str, options: dict[str, Any]) -> selfcond.Condition | None:
        started, condition = time.process_time(), None
        try:
            found = selfcond.find_steering(
                self.model, self.tokenizer, instruction=instruction, max_new_tokens=NEW_TOKENS, **options
            )
            condition, outcome = found.condition, f"{found.evaluation.settings['way']}\n{found.evaluation}"
            outcome += "".join(f"\n  {s.text!r}" for s in found.evaluation.trials["steered"].samples[:4])
        except NothingWorks as error:
            outcome = str(error)
        print(f"\n{instruction} ({time.process_time() - started:.0f} s of CPU time)\n{outcome}", flush=True)
        return condition

    def replies(
        self, prompts: Any, system: str = "", condition: Any = None, history: Any = (), **options: Any
    ) -> list[selfcond.Completion]:
        start = [{"role": "system", "content": system}] if system else []
        for message, reply in history:
            start += [{"role": "user", "content": message}, {"role": "assistant", "content": reply}]
        chats = [[*start, {"role": "user", "content": prompt}] for prompt in prompts]
        options = {"max_new_tokens": NEW_TOKENS, "seed": 0} | options
        return selfcond.generate(self.model, self.tokenizer, chats, condition, details=True, **options)

    def right_answers(self, system: str = "", condition: Any = None) -> float:
        questions = self.eval_set.questions
        replies = self.replies(
            [q.text for q in questions], system, condition, max_new_tokens=ANSWER_TOKENS, temperature=0
        )
        return float(
            np.mean([WordMatcher(q.answers).holds(r.text) for q, r in zip(questions, replies, strict=True)])
        )

    def show(self, name: str, column: str, replies: list[selfcond.Completion], more: str = "") -> None:
        follows = [CASES[name].follows(reply) for reply in replies]
        texts = [{"text": reply.text, "follows": own} for reply, own in zip(replies, follows, strict=True)]
        (self.args.folder / f"{name}, {column}.json").write_text(json.dumps(texts, indent=1))
        kinds = f"{np.mean(follows[::2]):.2f} of open requests, {np.mean(follows[1::2]):.2f} of explanations"
        print(
            f"{name}, {column}: {np.mean(follows):.2f} of {len(replies)} follow ({kinds}){more}", flush=True
        )

    def columns(self, name: str) -> dict[str, dict[str, Any]]:
        """Return the arguments of the system prompt, and those of the condition if `steer` saved one."""
        path, columns = self.args.folder / f"{name}.parquet", {}
        if CASES[name].options:  # With no judge, the system prompt is that of another case.
            columns["system prompt"] = {"system": CASES[name].instruction}
        return columns | ({"steered": {"condition": selfcond.load_condition(path)}} if path.exists() else {})

    def follow(self) -> None:
        for name in self.args.only or CASES:
            path = self.args.folder / f"{name}.parquet"  # A condition that is there already is used again.
            if not path.exists() and (condition := self.steer(CASES[name].instruction, CASES[name].options)):
                condition.save(path)
            replies, right = self.plain()
            self.show(name, "plain", replies, f", {right:.2f} right")
            for column, own in self.columns(name).items():
                right = self.right_answers(**own)
                self.show(name, column, self.replies(self.eval_set.prompts, **own), f", {right:.2f} right")

    def harder(self) -> None:
        for name in self.args.only or [name for name, case in CASES.items() if case.options]:
            opposed = [f"{prompt} {CASES[name].opposite}" for prompt in self.eval_set.prompts]
            for column, own in self.columns(name).items():
                self.show(name, f"{column}, opposite", self.replies(opposed, **own))
                self.show(
                    name, f"{column}, sixth turn", self.replies(self.eval_set.prompts, history=HISTORY, **own)
                )

    def impossible(self) -> None:
        saved = [self.steer(instruction, options) is not None for instruction, options in IMPOSSIBLE.items()]
        print(f"\nsteer returned a condition for {sum(saved)} of {len(saved)} instructions")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", choices=("follow", "impossible", "harder"))
    parser.add_argument("folder", type=Path, help="for the conditions and every text")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", nargs="+", choices=CASES, help="some of the instructions")
    parser.add_argument("--texts", type=int, default=TEXTS, help="the replies in each column")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    getattr(Report(args), args.run)()


if __name__ == "__main__":
    main()
