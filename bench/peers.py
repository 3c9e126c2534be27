"""`selfcond.generate` beside CTranslate2 and llama.cpp on a CPU: whole calls, taking turns in one process.

Every row of ours has a condition of its own, and the peers have none. They come from their PyPI packages:

    pip install ctranslate2 llama-cpp-python --no-binary llama-cpp-python
    python -m bench.peers --model openai-community/gpt2 [--gguf f32.gguf q8_0.gguf]

llama.cpp's `convert_hf_to_gguf.py` writes those files with `--outtype f32` and `--outtype q8_0`.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import selfcond
from selfcond.bench.conditions import distinct_conditions
from selfcond.io.files import cache_folder
from selfcond.io.printing import print_table

WORK = {"batch 1": (1, 8, 32), "batch 6": (6, 8, 32), "batch 32": (32, 8, 32), "prefill": (1, 512, 1)}
K, TOP_K = 300, 10
Engine = Callable[[list[list[int]], int], object]  # (prompts, new tokens)


def ours(model: Any, tokenizer: Any, weights: str) -> Engine:
    conditions = distinct_conditions(model, None, 32, K)
    generate = partial(selfcond.generate, model, tokenizer, top_k=TOP_K, stop_tokens=(), weights=weights)
    return lambda prompts, new: generate(prompts, conditions[: len(prompts)], new)


def ctranslate2(name: str, tokenizer: Any, compute_type: str) -> Engine:
    import ctranslate2

    folder = cache_folder() / "peers" / name.replace("/", "--")
    if not folder.exists():
        ctranslate2.converters.TransformersConverter(name).convert(str(folder), quantization="float32")
    generator = ctranslate2.Generator(
        str(folder), compute_type=compute_type, intra_threads=torch.get_num_threads()
    )

    def run(prompts: list[list[int]], new: int) -> None:
        tokens = [tokenizer.convert_ids_to_tokens(prompt) for prompt in prompts]
        # Only without the prompt in the result does it read the prompt in one pass.
        settings = {"max_length": new, "min_length": new, "include_prompt_in_result": False}
        results = generator.generate_batch(tokens, sampling_topk=TOP_K, **settings)
        assert all(len(result.sequences_ids[0]) == new for result in results)

    return run


class LlamaCpp:
    """A GGUF model in llama.cpp."""

    def __init__(self, path: Path) -> None:
        import llama_cpp as lib

        lib.llama_backend_init()
        self._lib, self._batch = lib, lib.llama_batch_init(512, 0, 1)
        self._model = lib.llama_model_load_from_file(os.fsencode(path), lib.llama_model_default_params())
        self._contexts: dict[int, Any] = {}

    def __call__(self, prompts: list[list[int]], new: int) -> None:
        """Forward passes alone: it is given its next tokens, and does not sample."""
        context, length = self._empty_context(len(prompts)), len(prompts[0])
        entries = [(t, i, r, i == length - 1) for r, ids in enumerate(prompts) for i, t in enumerate(ids)]
        self._decode(context, entries)
        for step in range(new - 1):
            self._decode(context, [(ids[0], length + step, row, True) for row, ids in enumerate(prompts)])

    def logits(self, ids: list[int]) -> torch.Tensor:
        """[tokens, vocabulary], after each token of one text."""
        lib, context = self._lib, self._empty_context(1)
        self._decode(context, [(token, position, 0, True) for position, token in enumerate(ids)])
        vocabulary = lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(self._model))
        return torch.tensor(np.ctypeslib.as_array(lib.llama_get_logits(context), (len(ids), vocabulary)))

    def _empty_context(self, rows: int) -> Any:
        lib = self._lib
        if rows not in self._contexts:
            settings = lib.llama_context_default_params()
            settings.n_ctx, settings.n_seq_max = max(1024, 256 * rows), rows
            settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
            self._contexts[rows] = lib.llama_init_from_model(self._model, settings)
        lib.llama_memory_clear(lib.llama_get_memory(self._contexts[rows]), False)
        return self._contexts[rows]

    def _decode(self, context: Any, entries: list[tuple[int, int, int, bool]]) -> None:
        batch = self._batch
        batch.n_tokens = len(entries)
        for i, (token, position, row, has_logits) in enumerate(entries):
            batch.token[i], batch.pos[i], batch.n_seq_id[i], batch.logits[i] = token, position, 1, has_logits
            batch.seq_id[i][0] = row
        assert self._lib.llama_decode(context, batch) == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--gguf", nargs="*", type=Path, default=[], help="the same model, for llama.cpp")
    parser.add_argument("--ctranslate2", nargs="*", default=["float32"], metavar="TYPE", help="float32, int8")
    parser.add_argument("--work", nargs="+", choices=WORK, default=list(WORK))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    model, tokenizer = selfcond.load_model(args.model, device="cpu")
    engines = {f"selfcond {weights}": ours(model, tokenizer, weights) for weights in ("exact", "int8")}
    engines |= {f"CTranslate2 {kind}": ctranslate2(args.model, tokenizer, kind) for kind in args.ctranslate2}
    engines |= {f"llama.cpp {path.stem}": LlamaCpp(path) for path in args.gguf}
    rows: dict[str, dict[str, object]] = {name: {"tokens/s": name} for name in engines}
    for engine in engines.values():
        engine([list(range(100, 108))], 32)
    for work in args.work:
        batch, length, new = WORK[work]
        prompts = np.random.default_rng(0).integers(100, 20_000, (batch, length)).tolist()
        times: dict[str, list[float]] = {name: [] for name in engines}
        for _ in range(args.rounds):
            for name, engine in engines.items():
                time.sleep(0.05)  # until the last engine's threads have stopped spinning
                start = time.perf_counter()
                engine(prompts, new)
                times[name].append(time.perf_counter() - start)
        for name in engines:
            rows[name][work] = round(batch * (new if new > 1 else length) / statistics.median(times[name]))
    print_table(list(rows.values()))


if __name__ == "__main__":
    main()
