"""The one search behind `steer` and `tune`: race the candidates, then confirm the winner on a fresh exam."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from selfcond.errors import SelfcondError
from selfcond.steering.measures.exam import Exam
from selfcond.steering.measures.examiner import Examiner
from selfcond.steering.measures.trial import Trial
from selfcond.tuning.limits import Limits
from selfcond.tuning.rule import Rule

Ladder = Sequence[Trial]  # one way of steering, from weak to strong
Round = tuple[int, int]  # how many candidates take part, and how many texts each has by its end
ATTEMPTS = 3  # at confirming
BY_LENGTH = ("perplexity", "repetition")  # the measures that change with the length of the texts


@dataclass(frozen=True)
class Search:
    rule: Rule
    trials: Sequence[Trial]  # each with the texts that it got before it was dropped
    best: Trial | None
    fresh: tuple[Trial, Trial] | None  # the plain model and the last one tried, on the fresh exam
    faults: Sequence[str] = ()  # of that one, over both exams


def search(
    examiner: Examiner,
    ladders: Sequence[Ladder],
    exams: tuple[Exam, Exam],
    rounds: Sequence[Round],
    limits: Limits,
    suppresses: bool,
) -> Search:
    with examiner.opened([trial for ladder in ladders for trial in ladder], exams) as opened:
        return _search(opened, ladders, exams, rounds, limits, suppresses)


def _search(
    examiner: Examiner,
    ladders: Sequence[Ladder],
    exams: tuple[Exam, Exam],
    rounds: Sequence[Round],
    limits: Limits,
    suppresses: bool,
) -> Search:
    rule = Rule(Trial("plain"), limits, suppresses)
    trials = alive = [trial for ladder in ladders for trial in ladder]
    for places, texts in rounds:
        alive = alive[:places]
        examiner.measure([rule.plain, *alive], exams[0], texts)
        if rule.plain.empty == 1:
            raise SelfcondError("the plain model writes nothing after these prompts; use --chat or others")
        alive = sorted(alive, key=rule.rank, reverse=True)  # stable, so the weaker wins a tie
    weaker = {strong: weak for ladder in ladders for weak, strong in pairwise(ladder)}
    stronger = {weak: strong for strong, weak in weaker.items()}
    hopeful = [trial for trial in alive if rule.worth(trial) > 0]
    queue = sorted(hopeful, key=lambda trial: bool(rule.faults(trial)))
    again, result = Rule(Trial("plain"), limits, suppresses), Search(rule, trials, None, None)
    tried: list[Trial] = []
    while queue and len(tried) < ATTEMPTS:
        trial = queue[0]
        examiner.measure([trial], exams[0], rounds[-1][1])  # it may have been dropped early
        fresh = Trial(trial.label, trial.condition, trial.k)
        examiner.measure([fresh] if again.plain.samples else [again.plain, fresh], exams[1])
        # The effect must show on texts that had no say in the choice. Costs are judged on all the texts.
        faults = Rule(rule.plain.cut_to(trial) + again.plain, limits, suppresses).faults(trial + fresh)
        if exams[1].max_new_tokens:  # texts of one length must not make up for those of another
            apart = {*rule.faults(trial), *again.faults(fresh)} - set(faults)
            faults += [name for name in BY_LENGTH if name in apart]
        holds = again.is_effective(fresh) and not faults
        result = Search(rule, trials, trial if holds else None, (again.plain, fresh), faults)
        if holds:
            break
        tried.append(trial)
        neighbour = (weaker if faults else stronger).get(trial)  # it cost too much, or else did too little
        queue = [other for other in (neighbour, *queue) if other is not None and other not in tried]
    return result
