"""How far `weights="int8"` moves a model's logits, on the first tokens of a text file."""

import argparse
from pathlib import Path

import torch

import selfcond
from selfcond.io.printing import print_table
from selfcond.io.reading import read_text
from selfcond.model.runner import Runner

ROWS, LENGTH = 8, 128


def errors(name: str, text: str) -> dict[str, object]:
    model, tokenizer = selfcond.load_model(name, device="cpu")
    ids = torch.tensor(tokenizer(text[: 20 * ROWS * LENGTH], verbose=False)["input_ids"][: ROWS * LENGTH])
    ids, found = ids.view(ROWS, LENGTH), []
    for weights in "exact", "int8":
        with Runner(model, "a benchmark", weights=weights) as runner:
            runner.linears.expect(1)
            found.append(runner.logits(ids).log_softmax(-1))
    exact, rounded = found
    losses = [-log_p[:, :-1].gather(2, ids[:, 1:, None]).mean() for log_p in found]
    # A shift of all logits changes nothing, so they are compared around their mean.
    moved = (rounded - exact) - (rounded - exact).mean(-1, keepdim=True)
    return {
        "model": name,
        "RMS logit error": float(moved.square().mean().sqrt()),
        "largest": float(moved.abs().max()),
        "KL, nats": float((exact.exp() * (exact - rounded)).sum(-1).mean()),
        "same top token": float((exact.argmax(-1) == rounded.argmax(-1)).float().mean()),
        "perplexity ×": float((losses[1] - losses[0]).exp()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("models", nargs="+")
    args = parser.parse_args()
    print_table([errors(name, read_text(args.corpus)) for name in args.models])


if __name__ == "__main__":
    main()
