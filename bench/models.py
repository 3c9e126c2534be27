"""Models for benchmarks: any that a user names, or random weights in a real shape, which need no network."""

import argparse
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from selfcond import load_model
from selfcond.model.loading import DTYPES, choose_device

HYBRID = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 4, "vocab_size": 16384}
HYBRID |= {"num_attention_heads": 8, "num_key_value_heads": 2}
SHAPES: dict[str, dict[str, Any]] = {
    "random:tiny": {"model_type": "gpt2", "n_embd": 64, "n_layer": 2, "n_head": 4, "vocab_size": 512},
    "random:tiny-llama": {
        "model_type": "llama",
        "hidden_size": 128,
        "intermediate_size": 192,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "vocab_size": 512,
    },
    "random:lfm2": HYBRID | {"model_type": "lfm2", "full_attn_idxs": [3]},
    "random:qwen3.5": HYBRID
    | {"model_type": "qwen3_5_text", "head_dim": 64, "linear_num_key_heads": 4, "linear_num_value_heads": 4},
    "random:gpt2-xl": {"model_type": "gpt2", "n_embd": 1600, "n_layer": 48, "n_head": 25},
    "random:llama-3-8b": {
        "model_type": "llama",
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
        "max_position_embeddings": 8192,
    },
}


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", default="openai-community/gpt2", help=f"a name, a folder or {list(SHAPES)}"
    )
    parser.add_argument("--device")
    parser.add_argument("--dtype", choices=list(DTYPES), help="default: fp32 on a CPU, bf16 on CUDA")


def open_model(args: argparse.Namespace) -> tuple[Any, Any]:
    """(model, tokenizer); a random model has no tokenizer."""
    device = choose_device(args.device)
    dtype = args.dtype or ("fp32" if device.type == "cpu" else "bf16")
    if args.model not in SHAPES:
        return load_model(args.model, device=str(device), dtype=dtype)
    config = AutoConfig.for_model(**SHAPES[args.model], bos_token_id=0, eos_token_id=0)
    torch.manual_seed(0)
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=DTYPES[dtype]).eval(), None
