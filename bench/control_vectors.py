"""Compare a control vector in llama.cpp with the same file in selfcond, by logits and by greedy text.

    python -m bench.control_vectors VECTOR.gguf --model MODEL --gguf MODEL-f32.gguf

llama.cpp's programs `llama-debug` and `llama-completion` must be on the PATH.
"""

import subprocess
from argparse import ArgumentParser, Namespace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

import selfcond

PROMPTS = ("Once upon a time", "The best thing about the weekend is", "In 1969, scientists")
NEW_TOKENS = 24


def run_llama_cpp(program: str, args: Namespace, prompt: str, *options: str) -> str:
    # An fp32 cache and plain attention keep llama.cpp's rounding close to ours.
    exact = "-t", "1", "-c", "256", "-ctk", "f32", "-ctv", "f32", "-fa", "off"
    command = [program, "-m", args.gguf, "--control-vector", args.vector, "-p", prompt, *exact, *options]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True)
    return done.stdout.decode(errors="replace")


def llama_cpp_logits(args: Namespace, prompt: str) -> tuple[torch.Tensor, np.ndarray]:
    """Return the prompt's token ids as llama.cpp reads them, and the logits of the next token."""
    with TemporaryDirectory() as folder:
        run_llama_cpp("llama-debug", args, prompt, "--save-logits", "--logits-output-dir", folder)
        stem = Path(folder, f"llamacpp-{Path(args.gguf).stem}")
        ids = torch.tensor(np.fromfile(f"{stem}-tokens.bin", np.int32)).long()
        return ids[None], np.fromfile(f"{stem}.bin", np.float32)


@torch.no_grad()
def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("vector", help="The control vector.")
    parser.add_argument("--model", required=True, help="The model, as transformers loads it.")
    parser.add_argument("--gguf", required=True, help="The same model, converted to GGUF in f32.")
    args = parser.parse_args()
    model, tokenizer = selfcond.load_model(args.model, device="cpu")
    condition = selfcond.load_condition(args.vector, model)
    greedy = "-n", str(NEW_TOKENS), "--temp", "0", "-no-cnv", "--no-display-prompt"
    for prompt in PROMPTS:
        ids, theirs = llama_cpp_logits(args, prompt)
        plain = model(ids).logits[0, -1].numpy()
        with selfcond.conditioned(model, condition):
            ours = model(ids).logits[0, -1].numpy()
        (text,) = selfcond.generate(model, tokenizer, [prompt], condition, NEW_TOKENS, temperature=0)
        their_text = run_llama_cpp("llama-completion", args, prompt, *greedy).replace(" [end of text]", "")
        print(
            f"gap {np.abs(ours - theirs).max():.2g}, plain model's gap {np.abs(plain - theirs).max():.3g}, "
            f"same text: {text.strip() == their_text.strip()}, {prompt + text!r}"
        )


if __name__ == "__main__":
    main()
