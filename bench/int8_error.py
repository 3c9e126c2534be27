"""How far `weights="int8"` moves a model's logits, on the first tokens of a text file.

With `--gguf`, the same is measured for those files in llama.cpp, which `bench.peers` says how to install.
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor

import selfcond
from bench.peers import LlamaCpp
from selfcond.engine.runner import Runner
from selfcond.io.printing import print_table
from selfcond.io.reading import read_text

ROWS, LENGTH = 8, 128


def errors(ids: Tensor, exact: Tensor, rounded: Tensor) -> dict[str, object]:
    """Compares two sets of logits [rows, length, vocabulary] for ids [rows, length]."""
    exact, rounded = exact.log_softmax(-1), rounded.log_softmax(-1)
    losses = [-log_p[:, :-1].gather(2, ids[:, 1:, None]).mean() for log_p in (exact, rounded)]
    # A shift of all logits changes nothing, so they are compared around their mean.
    moved = (rounded - exact) - (rounded - exact).mean(-1, keepdim=True)
    return {
        "RMS logit error": float(moved.square().mean().sqrt()),
        "largest": float(moved.abs().max()),
        "KL, nats": f"{(exact.exp() * (exact - rounded)).sum(-1).mean():.5f}",
        "same top token": float((exact.argmax(-1) == rounded.argmax(-1)).float().mean()),
        "perplexity ×": float((losses[1] - losses[0]).exp()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--gguf", nargs="*", type=Path, default=[], help="the same model, for llama.cpp")
    args = parser.parse_args()
    model, tokenizer = selfcond.load_model(args.model, device="cpu")
    tokens = tokenizer(read_text(args.corpus)[: 20 * ROWS * LENGTH], verbose=False)["input_ids"]
    ids = torch.tensor(tokens[: ROWS * LENGTH]).view(ROWS, LENGTH)

    def ours(weights: str) -> Tensor:
        with Runner(model, "a benchmark", weights=weights) as runner:
            runner.linears.expect(1)
            return runner.logits(ids)

    exact = ours("exact")
    rows = [{"weights": "selfcond int8", **errors(ids, exact, ours("int8"))}]
    for path in args.gguf:
        logits = torch.stack(list(map(LlamaCpp(path).logits, ids.tolist())))
        rows.append({"weights": f"llama.cpp {path.stem}", **errors(ids, exact, logits)})
    print_table(rows)


if __name__ == "__main__":
    main()
