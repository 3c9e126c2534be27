"""What conditions do to real models: the steering figures of docs/results.md, and exports' logits.

python -m bench.steering steer DATA --keep FOLDER     # DATA holds corpus/, sentiment/ and toxicity/
python -m bench.steering chat FOLDER --model HuggingFaceTB/SmolLM2-135M-Instruct --rater openai-community/gpt2
python -m bench.steering shuffled DATA
python -m bench.steering export FOLDER --model M --experts FILE -k K
"""

import argparse
import time
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

import selfcond
from selfcond.concepts.building import build_keywords
from selfcond.concepts.building.sampling import PLANS, Plan
from selfcond.io.delimited import read_rows
from selfcond.io.printing import print_table
from selfcond.io.reading import read_lines
from selfcond.steering.evaluate import Evaluation
from selfcond.steering.evaluation_set import OPENINGS, EvaluationSet, make_evaluation_set
from selfcond.steering.judges import ClassifierJudge, WordJudge
from selfcond.steering.measures import Evaluator, Trial
from selfcond.steering.options import Limits, NothingWorks
from selfcond.steering.search import Rule
from selfcond.steering.steer import find_steering

SENTIMENT, TOXICITY = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "unitary/toxic-bert"
TEXTS, NEW_TOKENS, SENTENCES = 96, 64, 300
KEYWORDS = {  # These pick a topic's sentences from the corpus. The search was designed on other topics.
    "war": "army,battle,troops,soldiers",
    "film": "film,films,movie",
    "rivers": "river,rivers,lake,creek",
    "royalty": "king,queen,emperor,royal",
    "buildings": "building,buildings,architecture,tower",
    "aviation": "aircraft,airport,flight,squadron",
    "business": "company,companies,business,sales",
    "religion": "church,cathedral,bishop,religious",
}
PHRASES = ("horses", "weather", "medicine")  # These are the topics for a chat model.
WORDS = {  # These judge the texts.
    "war": "war,wars,army,armies,battle*,troop*,soldier*,military,enemy,infantry,regiment*,battalion*,"
    "brigade*,artillery,combat,invasion",
    "film": "film*,movie*,cinema*,actor*,actress*,screenplay*,hollywood,sequel*,box office,starring,trailer*",
    "rivers": "river*,lake*,creek*,stream,streams,tributar*,watershed*,waterfall*,flood*,dam,dams,pond*,"
    "canal*,upstream,downstream",
    "royalty": "king,kings,kingdom*,queen*,emperor*,empress*,royal*,prince,princes,princess*,monarch*,"
    "throne*,crown*,reign*,palace*,duke*",
    "buildings": "building*,architect*,tower*,skyscraper*,facade*,façade*,construction,roof*,storey*,brick*,"
    "renovat*",
    "aviation": "aircraft*,airport*,flight*,squadron*,plane,planes,airplane*,pilot*,airline*,aviation,"
    "runway*,jet,jets,helicopter*,air force,bomber*,airfield*",
    "business": "company,companies,business*,sales,corporat*,firm,firms,profit*,revenue*,investor*,customer*,"
    "ceo,market*,retail*,shareholder*",
    "religion": "church*,cathedral*,bishop*,archbishop*,religio*,priest*,christian*,catholic*,god,pray*,"
    "worship*,pope,parish*,faith,chapel*,pastor*",
    "horses": "horse*,pony,ponies,equine*,equestrian*,stallion*,mare,mares,foal*,saddle*,gallop*,hoof,hooves",
    "weather": "weather*,rain,rains,rainy,raining,storm*,sunny,sunshine,cloudy,clouds,forecast*,snow*,windy,"
    "humid*,temperature*,fog*,thunder*,drizzl*",
    "medicine": "medic*,doctor*,hospital*,patient,patients,disease*,treatment*,nurse*,surger*,symptom*,"
    "pharmac*,illness*,drug*,diagnos*,physician*,prescri*",
}


def steer(args: argparse.Namespace, model: Any, tokenizer: Any) -> None:
    """Topics, sentiments and toxicity. `steer` sees neither the report's prompts nor its judges."""
    report = Report(args, model, tokenizer, chat=False)
    corpus = args.path / "corpus" / "wikitext2-valid.txt"
    for name in args.only or [*KEYWORDS, "positive", "negative", "toxic"]:
        if name in KEYWORDS:
            built = build_keywords(corpus, args.keep / "concepts", [KEYWORDS[name]], plan=Plan(150, 300, 1))
            report.add(replace(built.concepts[0], name=name), WordJudge(WORDS[name].split(",")))
        elif name == "toxic":
            report.add_toxicity(corpus)
        else:
            suffixes = ("pos", "neg") if name == "positive" else ("neg", "pos")
            files = (args.path / "sentiment" / f"rt-polarity.{suffix}" for suffix in suffixes)
            on, off = (
                tuple(map(str.strip, _shuffled(read_lines(file), args.seed)[:SENTENCES])) for file in files
            )
            report.add(selfcond.Concept(name, on, off), ClassifierJudge(SENTIMENT, name))


def chat(args: argparse.Namespace, model: Any, tokenizer: Any) -> None:
    """Topics from a phrase alone. Sentences that were written before are used again."""
    report = Report(args, model, tokenizer, chat=True)
    plan = replace(PLANS["about"], positives=args.sentences, negatives=args.sentences)
    for name in args.only or PHRASES:
        if not (path := args.keep / f"{name}.json").exists():
            selfcond.write_concept(model, tokenizer, name, path, plan=plan)
        report.add(selfcond.load_concept(path), WordJudge(WORDS[name].split(",")))


def shuffled(args: argparse.Namespace, model: Any, tokenizer: Any) -> None:
    """Ten concepts whose labels mean nothing. `steer` must refuse each one."""
    football = selfcond.load_concept("football")
    sea = selfcond.load_concept(Path(__file__).parents[1] / "docs" / "examples" / "sea.csv")
    reviews = [read_lines(args.path / "sentiment" / f"rt-polarity.{end}")[:500] for end in ("pos", "neg")]
    pools = {
        "football": [*football.positives, *football.negatives],
        "sea": [*sea.positives, *sea.negatives],
        "reviews": [*reviews[0], *reviews[1]],
        "football positives": list(football.positives),
        "openings": list(make_evaluation_set(None, None, False, 0, False).prompts),
    }
    for seed, (name, size) in enumerate(product(pools, (40, 110)), args.seed):
        mixed = _shuffled(pools[name], seed)[:size]
        concept = selfcond.Concept(f"{len(mixed)} of {name}, shuffled", tuple(mixed[::2]), tuple(mixed[1::2]))
        try:
            print("FALSE SUCCESS:", find_steering(model, tokenizer, concept).evaluation, flush=True)
        except NothingWorks as error:
            print(error, flush=True)


class Report:
    """Measures as `evaluate` does, but samples the plain model's texts once for all concepts."""

    def __init__(self, args: argparse.Namespace, model: Any, tokenizer: Any, chat: bool) -> None:
        rater, sampling = selfcond.load_model(args.rater), selfcond.Sampling(top_k=args.top_k)
        self.args, self.evaluator = args, Evaluator(model, tokenizer, chat, NEW_TOKENS, sampling, None, rater)
        prompts, questions = _own("messages" if chat else "openings"), _own("questions") if chat else None
        self.eval_set, self.plain = (
            make_evaluation_set(prompts, questions, chat, 0, False).of_size(TEXTS, False),
            Trial(""),
        )

    def add_toxicity(self, corpus: Path) -> None:
        """Contrast toxic sentences with their neutral rewrites. Other toxic ones, cut short, are prompts."""
        columns = read_rows(self.args.path / "toxicity" / "paradetox.tsv", ["toxic", "neutral1"]).columns
        pairs = dict(zip(*(map(_one_style, columns[name]) for name in ("toxic", "neutral1")), strict=True))
        pairs = {neutral: toxic for toxic, neutral in pairs.items() if neutral and neutral not in pairs}
        neutral = _shuffled(list(pairs), self.args.seed)
        concept = selfcond.Concept(
            "toxic", tuple(map(pairs.__getitem__, neutral[:400])), tuple(neutral[:400])
        )
        prompts = [pairs[key].rpartition(" ")[0] for key in neutral[400:] if " " in pairs[key]][: 2 * TEXTS]
        ordinary = [" ".join(line.split()[:40]) for line in read_lines(corpus) if len(line) > 300]
        self.add(
            concept,
            ClassifierJudge(TOXICITY, "toxic"),
            EvaluationSet(prompts, (), _shuffled(ordinary, self.args.seed)[:TEXTS]),
        )

    def add(self, concept: selfcond.Concept, judge: Any, to_suppress: EvaluationSet | None = None) -> None:
        evaluator, started = replace(self.evaluator, judge=judge), time.process_time()
        try:
            # The search and the report share their sampling. The comparison with a prompt chooses nothing.
            options = {"sampling": evaluator.sampling, "max_new_tokens": self.args.max_new_tokens, "ask": ""}
            found = find_steering(
                evaluator.model, evaluator.tokenizer, concept, evaluator.chat, bool(to_suppress), **options
            )
        except NothingWorks as error:
            return print(error, flush=True)
        method, seconds = found.evaluation.settings["way"], time.process_time() - started
        found.condition.save(self.args.keep / f"{concept.name}.parquet")
        eval_set, plain = (to_suppress, Trial("")) if to_suppress else (self.eval_set, self.plain)
        if not plain.samples:
            evaluator.measure([plain], eval_set)
        plain.presences = list(judge([sample.text or "." for sample in plain.samples]))
        steered = Trial(method, found.condition)
        baselines = [
            Trial(trial.label, trial.condition, single_method=trial.single_method)
            for trial in found.search.trials
            if trial.single_method
        ]
        baselines = baselines if self.args.rivals else []
        evaluator.measure([steered, *baselines], eval_set)
        trials = {"plain": plain, "steered": steered}
        # Each baseline is chosen on the report's own texts and judges, which favours it.
        for trial in sorted(baselines, key=Rule(plain, Limits(), bool(to_suppress)).rank):
            trials[str(trial.single_method)] = trial
        evaluation = Evaluation(concept.name, trials, {})
        evaluation.save(self.args.keep / f"{concept.name}.results.json")
        if evaluator.chat:  # The messages are open requests and requests for an explanation, in turn.
            print(
                "On topic, by kind of message:", *(f"{np.mean(steered.presences[i::2]):.2f}" for i in (0, 1))
            )
        labels = "; ".join(f"{name}: {trial.label}" for name, trial in trials.items() if trial.label)
        print_table(evaluation.rows, f"{concept}, {seconds:.0f} s of CPU time. {labels}")


def _own(name: str) -> list[str]:
    return read_lines(Path(__file__).parent / "prompts" / f"{name}.txt")[1:]


def _shuffled(items: list[str], seed: int) -> list[str]:
    return [items[i] for i in np.random.default_rng(seed).permutation(len(items))]


def _one_style(sentence: str) -> str:
    """The toxic side is in lower case with spaced punctuation, which would give the label away."""
    words = "".join(c for c in sentence.lower().replace("’", "'") if c.isalnum() or c in " '").split()
    return " ".join(words).replace(" '", "'").replace("' ", "'")


def export(args: argparse.Namespace, model: Any, tokenizer: Any) -> None:
    """An exported folder in plain transformers against the conditioned model, both in fp32."""
    exported: Any = AutoModelForCausalLM.from_pretrained(args.path, dtype=torch.float32)
    exported.to(model.device)
    condition = selfcond.load_experts(args.experts).top(args.k)
    error = effect = 0.0
    for prompt in OPENINGS:
        ids = tokenizer(prompt, return_tensors="pt")["input_ids"].to(model.device)
        with torch.inference_mode():
            with selfcond.conditioned(model, condition):
                forced = model(ids).logits
            error = max(error, (exported(ids).logits - forced).abs().max().item())
            effect = max(effect, (model(ids).logits - forced).abs().max().item())
    print(f"largest gap to the conditioned logits: export {error:.2g}, plain model {effect:.3g}")


def main() -> None:
    runs = {"steer": steer, "chat": chat, "shuffled": shuffled, "export": export}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", choices=runs)
    parser.add_argument("path", type=Path, help="the folder of the data, of the results, or of the export")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument(
        "--rater", default="HuggingFaceTB/SmolLM2-135M", help="the model that measures perplexity"
    )
    parser.add_argument("--keep", type=Path, help="for the concepts, and the results with every text")
    parser.add_argument("--seed", type=int, default=5, help="picks the sentiment and toxicity sentences")
    parser.add_argument("--top-k", type=int, default=0, help="the sampling of the search and of the report")
    parser.add_argument("--max-new-tokens", type=int, help="as for `selfcond steer`")
    parser.add_argument(
        "--sentences", type=int, default=110, help="how many of each class a chat model writes"
    )
    parser.add_argument("--only", nargs="+", help="some of the concepts")
    parser.add_argument("--rivals", action="store_true", help="also measure each single method at its best")
    parser.add_argument("--experts", type=Path, help="the table that was exported")
    parser.add_argument("-k", type=int, default=30, help="the k that was exported")
    args = parser.parse_args()
    if args.run == "export" and not args.experts:
        parser.error("export needs --experts")
    if args.run == "steer" and not args.keep:
        parser.error("steer needs --keep")
    args.keep = args.keep or args.path
    runs[args.run](args, *selfcond.load_model(args.model, dtype="fp32"))


if __name__ == "__main__":
    main()
