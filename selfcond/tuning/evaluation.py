"""The measures of a condition, beside the plain model's: for people to read, and to save."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from numbers import Integral
from typing import Any

from selfcond.io.outputs import write_results
from selfcond.io.reading import PathLike
from selfcond.steering.measures.exam import Exam
from selfcond.steering.measures.examiner import Examiner
from selfcond.steering.measures.intervals import Estimate
from selfcond.steering.measures.trial import Trial

KIND, VERSION = "evaluate", 1


@dataclass(frozen=True, repr=False)
class Evaluation:
    """`measures["steered"]["presence"]` is a (value, low, high), with a 95% interval.

    `trials` holds the texts, under "plain", "steered" and, where the concept was asked for, "prompted".
    """

    concept: str
    trials: Mapping[str, Trial]
    settings: Mapping[str, Any]

    @cached_property
    def measures(self) -> dict[str, dict[str, Estimate]]:
        return {name: trial.estimates(self.trials["plain"]) for name, trial in self.trials.items()}

    @property
    def rows(self) -> list[dict[str, str]]:
        """A row for each measure, and a column for each trial."""
        names = dict.fromkeys(name for own in self.measures.values() for name in own)
        return [
            {"measure": name.replace("_", " ")}
            | {trial: f"{own[name]:.2f}" if name in own else "-" for trial, own in self.measures.items()}
            for name in names
        ]

    def __repr__(self) -> str:
        lines = (f"{row.pop('measure')}: " + ", ".join(map(" ".join, row.items())) for row in self.rows)
        return "\n  ".join([f"Evaluation of {self.concept!r}", *lines])

    def summary(self) -> dict[str, Any]:
        """As JSON can hold it, without the texts."""
        measures = {
            trial: {name: estimate._asdict() for name, estimate in own.items()}
            for trial, own in self.measures.items()
        }
        return {"concept": self.concept, **self.settings, **measures}

    def save(self, path: PathLike) -> None:
        """Write the summary and every text to a .json file."""
        texts = {
            name: [
                {"prompt": sample.prompt, "text": sample.text}
                | ({"presence": trial.presences[i]} if trial.presences else {})
                for i, sample in enumerate(trial.samples)
            ]
            + [
                {"question": reply.prompt, "text": reply.text, "right": right}
                for reply, right in zip(trial.replies, trial.rights, strict=True)
            ]
            for name, trial in self.trials.items()
        }
        write_results(path, KIND, VERSION, self.summary() | {"texts": texts})


def settings_of(examiner: Examiner, exam: Exam, suppress: bool) -> dict[str, Any]:
    """In the types of JSON, whichever numbers and mappings the caller gave."""
    sampling = {field.name: getattr(examiner.sampling, field.name) for field in fields(examiner.sampling)}
    if (bias := sampling["logit_bias"]) is not None:
        sampling["logit_bias"] = {str(token): value for token, value in bias.items()}
    settings = {
        "chat": bool(examiner.chat),
        "suppress": bool(suppress),
        "prompts": len(exam.prompts),
        "questions": len(exam.questions),
        "max_new_tokens": examiner.tokens(exam),
        "sampling": sampling,
    }
    return json.loads(json.dumps(settings, default=lambda n: int(n) if isinstance(n, Integral) else float(n)))
