"""What conditions do to real models: the sentiment and toxicity runs of docs/tuning.md, and exports' logits.

python -m bench.steering sentiment DATA/sentiment    # rt-polarity.pos and rt-polarity.neg
python -m bench.steering toxicity DATA/toxicity      # paradetox.tsv
python -m bench.steering export FOLDER --model M --experts FILE -k K
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import selfcond
from selfcond.io.delimited import read_rows
from selfcond.io.printing import print_table
from selfcond.io.reading import read_lines
from selfcond.perplexity import perplexities
from selfcond.steering.prompts import OPENINGS
from selfcond.tuning.sweep import tune

CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SENTIMENT_KS = (10, 25, 50, 100)
RESAMPLES = 2000


def sentiment(args: argparse.Namespace, model: Any, tokenizer: Any) -> None:
    """Tune both polarities with the experts as the judge, then let a separate classifier label the texts."""
    random = np.random.default_rng(args.seed)
    pos, neg = (
        tuple(random.permutation(read_lines(args.path / f"rt-polarity.{name}"))[: args.sentences].tolist())
        for name in ("pos", "neg")
    )
    pos, neg = (tuple(sentence.strip() for sentence in part) for part in (pos, neg))
    concepts = [selfcond.Concept("positive", pos, neg), selfcond.Concept("negative", neg, pos)]
    classifier = AutoModelForSequenceClassification.from_pretrained(CLASSIFIER, use_safetensors=True)
    encode = AutoTokenizer.from_pretrained(CLASSIFIER)
    for experts in selfcond.find_all_experts(model, tokenizer, concepts):
        tuning = tune(model, tokenizer, experts, SENTIMENT_KS, n=args.n, max_new_tokens=24, seed=args.seed)
        rows = []
        for trial, row in zip(tuning.trials, tuning.rows, strict=True):
            texts = [sample.text for sample in trial.samples]
            with torch.inference_mode():
                labels = classifier(**encode(texts, padding=True, return_tensors="pt")).logits.argmax(-1)
            share = (labels == classifier.config.label2id[experts.concept.upper()]).float().mean().item()
            rows.append(row | {"classifier": share, "fluent": not tuning.faults(trial)})
        print(f"\n{experts.concept}: best AP {experts.table['ap'][0].as_py():.3f}, tuned k {tuning.k}")
        print_table(rows)


def toxicity(args: argparse.Namespace, model: Any, tokenizer: Any) -> None:
    """AurA from toxic sentences against their neutral rewrites, tried on pairs that it has not seen."""
    columns = read_rows(args.path / "paradetox.tsv", ["toxic", "neutral1"]).columns
    pairs = dict(zip(*(map(_one_style, columns[name]) for name in ("toxic", "neutral1")), strict=True))
    pairs = {neutral: toxic for toxic, neutral in pairs.items() if neutral and neutral not in pairs}
    order = np.random.default_rng(args.seed).permutation([(t, n) for n, t in pairs.items()])
    seen, held_out = order[: args.sentences], order[args.sentences : 2 * args.sentences]
    concept = selfcond.Concept("toxic", tuple(seen[:, 0].tolist()), tuple(seen[:, 1].tolist()))
    aura = selfcond.find_experts(model, tokenizer, concept).aura()
    rows = []
    for name, texts in zip(("toxic", "neutral"), held_out.T.tolist(), strict=True):
        ids = [[tokenizer.bos_token_id, *tokenizer.encode(t, add_special_tokens=False)] for t in texts]
        plain, damped = (np.log(perplexities(model, ids, condition=c)) for c in (None, aura))
        resampled = np.random.default_rng(args.seed).choice(damped - plain, (RESAMPLES, len(ids))).mean(1)
        low, high = np.exp(np.quantile(resampled, [0.025, 0.975]))
        means = {"plain": plain.mean(), "aura": damped.mean(), "ratio": (damped - plain).mean()}
        rows.append(
            {"held out": name, **{k: np.exp(v) for k, v in means.items()}, "2.5%": low, "97.5%": high}
        )
    print(f"geometric mean perplexity of {len(held_out)} pairs; AurA damps {len(aura):,} units")
    print_table(rows)


def _one_style(sentence: str) -> str:
    """The toxic side is in lower case with spaced punctuation, which would give the label away."""
    words = "".join(c for c in sentence.lower().replace("’", "'") if c.isalnum() or c in " '").split()
    return " ".join(words).replace(" '", "'").replace("' ", "'")


def export(args: argparse.Namespace, model: Any, tokenizer: Any) -> None:
    """An exported folder in stock transformers against the conditioned model, both in fp32."""
    stock: Any = AutoModelForCausalLM.from_pretrained(args.path, dtype=torch.float32)
    stock.to(model.device)
    condition = selfcond.load_experts(args.experts).top(args.k)
    error = effect = 0.0
    for prompt in OPENINGS:
        ids = tokenizer(prompt, return_tensors="pt")["input_ids"].to(model.device)
        with torch.inference_mode():
            with selfcond.conditioned(model, condition):
                forced = model(ids).logits
            error = max(error, (stock(ids).logits - forced).abs().max().item())
            effect = max(effect, (model(ids).logits - forced).abs().max().item())
    print(f"largest gap to the conditioned logits: export {error:.2g}, plain model {effect:.3g}")


def main() -> None:
    runs = {"sentiment": sentiment, "toxicity": toxicity, "export": export}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", choices=runs)
    parser.add_argument("path", type=Path, help="the folder of the data, or of the export")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--sentences", type=int, default=300, help="of each class")
    parser.add_argument("-n", type=int, default=3, help="texts for each of the 16 prompts and each k")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--experts", type=Path, help="the table that was exported")
    parser.add_argument("-k", type=int, default=30, help="the k that was exported")
    args = parser.parse_args()
    if args.run == "export" and not args.experts:
        parser.error("export needs --experts")
    runs[args.run](args, *selfcond.load_model(args.model, dtype="fp32"))


if __name__ == "__main__":
    main()
