"""`selfcond.score` against a bare forward pass over the same tokens, or with --data its AP against baselines.

The folder of --data holds sentiment/rt-polarity.{pos,neg}, toxicity/paradetox.tsv and homographs/train/*.tsv.
"""

import argparse
import csv
import re
from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score
from sklearn.model_selection import GridSearchCV
from sklearn.preprocessing import StandardScaler

import selfcond
from bench.models import add_model_arguments, open_model
from bench.random_text import number_tokenizer, random_texts
from bench.timing import compare
from selfcond.bench.timing import machine
from selfcond.io.printing import print_table
from selfcond.model.sites import find_sites
from selfcond.steering.detector import DEFAULT_K

SIZES = [(1, 16, 1), (1, 256, 1), (32, 32, 1), (32, 32, 100)]  # texts, tokens in each, concepts
# The probe was designed on the first lines of each file and on the first words, so those are left out.
DESIGN_LINES, DESIGN_WORDS = 2000, 6
CLASS_SIZE, WORDS, LEAST_OF_A_SENSE = 600, 16, 35


def deepest_table(model: Any, seed: int) -> selfcond.Experts:
    """Random experts, one of them in the last site, so that the pass cannot stop early."""
    random, sites = np.random.default_rng(seed), list(find_sites(model).sites.values())
    chosen = [sites[-1], *(sites[i] for i in random.integers(len(sites), size=DEFAULT_K - 1))]
    units = random.choice(min(site.width for site in sites), DEFAULT_K, replace=False)
    columns = {"layer": [site.name for site in chosen], "unit": units}
    values = {"ap": np.ones(DEFAULT_K), "on_mean": np.ones(DEFAULT_K), "off_mean": np.zeros(DEFAULT_K)}
    return selfcond.Experts(pa.table(columns | values), str(seed))


def measure(model: Any, count: int, length: int, concepts: int, rounds: int) -> dict[str, object]:
    """The texts have one length, so the bare pass meets no padding. It has no LM head and no cache."""
    tokenizer = number_tokenizer(model.config.vocab_size)
    texts = random_texts(model.config.vocab_size, np.full(count, length))
    ids = torch.tensor(tokenizer(texts)["input_ids"], device=model.device)
    tables = [deepest_table(model, seed) for seed in range(concepts)]
    works = {
        "bare": torch.inference_mode()(lambda: model.base_model(input_ids=ids, use_cache=False)),
        "score": lambda: selfcond.score(model, tokenizer, tables, texts),
    }
    times = compare(works, rounds)
    row = {"texts": count, "tokens": length, "concepts": concepts}
    return row | {f"{name}, s": t for name, t in times.items()} | {"ratio": times["score"] / times["bare"]}


def read_tsv(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file, delimiter="\t"))


def tasks(data: Path) -> Iterator[tuple[str, list[str], list[str]]]:
    """Yield each task's name, positives and negatives."""
    random = Random(0)
    reviews = [
        (data / f"sentiment/rt-polarity.{end}").read_text("cp1252").split("\n") for end in ("pos", "neg")
    ]
    good, bad = (
        random.sample([line.strip() for line in own[DESIGN_LINES:-1]], CLASS_SIZE) for own in reviews
    )
    yield "sentiment", good, bad
    rows = random.sample(read_tsv(data / "toxicity/paradetox.tsv")[DESIGN_LINES:], 2 * CLASS_SIZE)
    classes = [row["toxic"] for row in rows[:CLASS_SIZE]], [row["neutral1"] for row in rows[CLASS_SIZE:]]
    yield "toxicity, verbatim", *classes
    # Only the neutral sentences have capitals and ordinary spacing, which gives their class away.
    toxic, neutral = ([" ".join(re.findall(r"\w+(?:'\w+)*|\S", s.lower())) for s in own] for own in classes)
    yield "toxicity, same case and spacing", toxic, neutral
    words = []
    for path in sorted(data.glob("homographs/train/*.tsv")):
        senses: dict[str, list[str]] = {}
        for row in read_tsv(path):
            senses.setdefault(row["wordid"], []).append(row["sentence"])
        rare, *others = sorted(senses.values(), key=len)
        if len(others) == 1 and len(rare) >= LEAST_OF_A_SENSE:
            words.append((f"sense of {path.stem}", rare, others[0]))
    yield from words[DESIGN_WORDS : DESIGN_WORDS + WORDS]


@torch.inference_mode()
def middle_means(model: Any, tokenizer: Any, texts: list[str]) -> np.ndarray:
    """Return the middle block's mean output on each text, without the first token, by transformers alone."""
    means = []
    for first in range(0, len(texts), 8):
        rows = tokenizer(texts[first : first + 8])["input_ids"]
        ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True)
        states = model.base_model(ids.to(model.device), output_hidden_states=True).hidden_states
        for row, own in zip(rows, states[len(states) // 2], strict=True):
            means.append(own[min(1, len(row) - 1) : len(row)].float().mean(0).cpu().numpy())
    return np.stack(means)


def accuracy(
    model: Any, tokenizer: Any, name: str, positives: list[str], negatives: list[str]
) -> dict[str, Any]:
    """Every third sentence is held out. Each baseline gets the penalty that cross-validation prefers."""
    texts = np.array(positives + negatives)
    labels, is_test = np.arange(len(texts)) < len(positives), np.arange(len(texts)) % 3 == 0
    train, test = texts[~is_test].tolist(), texts[is_test].tolist()
    concept = selfcond.Concept(name, *(texts[~is_test & (labels == own)].tolist() for own in (True, False)))
    scores = selfcond.score(model, tokenizer, concept, test, by_token=False)
    table = selfcond.find_experts(model, tokenizer, concept, top=DEFAULT_K, progress=False)
    found = {"score": scores, "experts": selfcond.score(model, tokenizer, table, test, by_token=False)}
    scaler, tfidf = (
        StandardScaler(),
        TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True),
    )
    fitted, held_out = (middle_means(model, tokenizer, own) for own in (train, test))
    for baseline, seen, unseen, grid in [
        ("probe", scaler.fit_transform(fitted), scaler.transform(held_out), [0.001, 0.01, 0.1, 1]),
        ("TF-IDF", tfidf.fit_transform(train), tfidf.transform(test), [1, 10, 100]),
    ]:
        search = GridSearchCV(LogisticRegression(max_iter=1000), {"C": grid}, scoring="average_precision")
        found[baseline] = search.fit(seen, labels[~is_test]).decision_function(unseen)
    truth = labels[is_test]
    row = {"task": name} | {key: average_precision_score(truth, own) for key, own in found.items()}
    row |= {"reported AP": scores.probes[0] and scores.probes[0].held_out_ap}
    for key in "score", "experts":
        row |= {f"{key} on +": found[key][truth].mean(), f"{key} on -": found[key][~truth].mean()}
    return row


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--data", type=Path, help="Measure AP on the data sets in this folder, and not time.")
    add_model_arguments(parser)
    args = parser.parse_args(argv)
    model, tokenizer = open_model(args)
    if args.data:
        rows = [accuracy(model, tokenizer, *task) for task in tasks(args.data)]
        senses = [row for row in rows if row["task"].startswith("sense")]
        mean = {key: np.mean([row[key] for row in senses]) for key in senses[0] if key != "task"}
        print_table([*rows, {"task": "word senses, mean"} | mean], "Held-out AP, and mean scores", 3)
        return
    print_table([measure(model, *size, args.rounds) for size in SIZES], machine(model.device), 3)


if __name__ == "__main__":
    main()
