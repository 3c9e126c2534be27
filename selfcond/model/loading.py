"""Loading a causal language model and its tokenizer by hub name or folder."""

from functools import partial
from importlib.util import find_spec
from json import JSONDecodeError
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from selfcond.errors import SelfcondError, check_choice
from selfcond.model.anatomy import Tokenizer, unwrap
from selfcond.model.chat_ids import remember_tokenizer
from selfcond.model.memory import enough_memory

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
NO_TOKENIZER = "it has no tokenizer.json; save its tokenizer there with tokenizer.save_pretrained"


def load_model(
    name: str,
    *,
    device: str | None = None,
    dtype: str | None = None,
    device_map: str | None = None,
    trust_remote_code: bool = False,
) -> tuple[torch.nn.Module, Tokenizer]:
    """Load a causal language model's safetensors weights, and its tokenizer.

    Args:
        name: A Hugging Face name or a folder.
        device: Such as "cpu" or "cuda:1"; by default CUDA if there is one.
        dtype: "fp32", "fp16", "bf16", or "auto" for the checkpoint's. By default fp32 on a CPU, else "auto".
        device_map: Such as "auto", to spread a large model over devices. Give no `device` with it.
        trust_remote_code: Whether to run code that comes with the model.

    Example:
        model, tokenizer = selfcond.load_model("openai-community/gpt2")
    """
    check_choice("dtype", dtype or "auto", ["auto", *DTYPES])
    if device_map and device:
        raise SelfcondError("a device and a device map were both given; give one")
    if device_map and find_spec("accelerate") is None:
        raise SelfcondError("a device map needs accelerate; install selfcond with the extra `large`")
    target = choose_device(device)
    dtype = dtype or ("fp32" if target.type == "cpu" else "auto")
    fitting = partial(enough_memory, f"the model {name!r}", "free some, raise the limit, or use --dtype bf16")
    try:
        with fitting():
            tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
            config = AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
            loaded: Any = auto_class(config.model_type).from_pretrained(
                name,
                dtype=DTYPES.get(dtype, dtype),
                device_map=device_map,
                trust_remote_code=trust_remote_code,
                use_safetensors=True,  # the other checkpoint format is a pickle
                output_loading_info=True,
            )
    except (OSError, ValueError, RuntimeError, ImportError, SafetensorError) as error:
        raise SelfcondError(f"cannot load model {name!r}: {_cause(name, error)}") from error
    model, info = loaded
    if missing := sorted(info["missing_keys"]):  # transformers would fill them with random numbers
        raise SelfcondError(
            f"{name!r} lacks {len(missing)} of its weights, such as {missing[0]}; use a whole causal "
            "language model"
        )
    unwrap(model)  # refuses an encoder
    if not tokenizer.get_vocab().keys() - set(tokenizer.all_special_tokens):  # made up, for want of files
        raise SelfcondError(f"cannot load model {name!r}: {NO_TOKENIZER}")
    remember_tokenizer(model, tokenizer)
    with fitting():
        return (model if device_map else model.to(target)), tokenizer


def auto_class(kind: str) -> Any:
    """A multimodal checkpoint is loaded whole, unless transformers can load its language model alone."""
    is_wrapped = (
        kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.keys() - MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys()
    )
    return AutoModelForImageTextToText if is_wrapped else AutoModelForCausalLM


def choose_device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise SelfcondError(f"device {name!r} is not available here; use cpu, or cuda with a GPU") from error
    return device


def _cause(name: str, error: Exception) -> str:
    text = str(error).strip()
    if Path(name).is_file():
        return "it is a file; give the model's folder"
    if Path(name).is_dir() and not (Path(name) / "config.json").exists():
        return "the folder has no config.json; give a folder written by save_pretrained"
    if "Unrecognized configuration class" in text:
        return "it is not a causal language model; use one such as GPT-2 or Llama"
    if "instantiate the backend tokenizer" in text:
        return NO_TOKENIZER
    if isinstance(error, SafetensorError | JSONDecodeError):
        return f"one of its files is cut or damaged ({text}); download or save it again"
    if "trust_remote_code" in text:
        return "it runs code of its own; pass --trust-remote-code if you trust that code"
    if "model.safetensors" in text and isinstance(error, OSError):
        return "it has no safetensors weights, and pickled ones are never loaded; convert it first"
    unserved = HfHubHTTPError | LocalEntryNotFoundError | ValueError
    if isinstance(error, OSError) and isinstance(error.__cause__, unserved):
        return "no such folder, and the hub did not serve it; check the name, your login and the network"
    return text.splitlines()[0] if text else type(error).__name__
