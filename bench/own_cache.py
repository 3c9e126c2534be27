"""A model outside the decode loop: prompts of different lengths and conditions, against `model.generate`."""

import argparse
import statistics
import warnings

import numpy as np
import torch

from bench.models import add_model_arguments, open_model
from selfcond import Request, Sampling, SelfcondWarning
from selfcond.bench.conditions import random_conditions
from selfcond.bench.timing import machine, seconds
from selfcond.generation.generate import complete

ROWS, NEW, UNITS = 32, 32, 300


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_arguments(parser)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args(argv)
    model, _ = open_model(args)
    warnings.simplefilter("ignore", SelfcondWarning)
    rng, conditions = np.random.default_rng(0), random_conditions(model, ROWS, UNITS)
    prompts = [rng.integers(1, 500, 4 + row).tolist() for row in range(ROWS)]
    ids = torch.tensor([[0] * (len(prompts[-1]) - len(p)) + p for p in prompts], device=model.device)

    def ours() -> None:
        rows = zip(prompts, conditions, strict=True)
        complete(model, [Request(prompt, NEW, own, Sampling(0)) for prompt, own in rows])

    @torch.inference_mode()
    def baseline(new: int = NEW) -> None:
        settings = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0}
        model.generate(ids, attention_mask=(ids > 0).long(), max_new_tokens=new, **settings)

    baseline(2)
    first, *later = ((seconds(ours), seconds(baseline)) for _ in range(1 + args.rounds))
    print(f"{args.model} on {machine(model.device)}")
    print(f"model.generate, no condition: {ROWS * NEW / statistics.median(s for _, s in later):.0f} tokens/s")
    print(f"selfcond, {ROWS} conditions: {statistics.median(s / o for o, s in later):.2f} times as fast")
    print(f"its first call, which also tries the model: {first[1] / first[0]:.2f} times")


if __name__ == "__main__":
    main()
