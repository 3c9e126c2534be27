"""Facts about a causal language model, such as its context length, and removing its wrappers."""

from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from selfcond.errors import SelfcondError
from selfcond.model.private_api import is_compile_wrapper, uncompiled

Tokenizer = PreTrainedTokenizerBase
# Attention can need memory by the square of a text's length, so there must be a limit.
DEFAULT_CONTEXT = 8192


def unwrap(model: Any) -> PreTrainedModel:
    """Return the transformers model inside torch.compile's and PEFT's wrappers. LoRA layers stay in it."""
    while not isinstance(model, PreTrainedModel):
        if is_compile_wrapper(model):
            model = uncompiled(model)
        elif hasattr(model, "get_base_model"):
            if model.active_peft_config.is_prompt_learning:
                raise SelfcondError(
                    f"this {type(model).__name__} uses prompt learning, such as prefix tuning, whose "
                    "virtual tokens selfcond cannot follow; use a LoRA adapter, or the base model"
                )
            model = model.get_base_model()
        else:
            raise SelfcondError(
                f"expected a transformers causal language model, not {type(model).__name__}; load one with "
                "AutoModelForCausalLM"
            )
    if model.config.is_encoder_decoder:
        raise SelfcondError(f"{type(model).__name__} is an encoder-decoder; use a causal language model")
    # Some decoders' configs also have is_decoder=False, so the attention layers decide.
    if not getattr(model.config, "is_decoder", True) and not any(
        getattr(module, "is_causal", False) for module in model.modules()
    ):
        raise SelfcondError(
            f"{type(model).__name__} is an encoder; use a causal language model such as GPT-2 or Llama"
        )
    if not model.can_generate() and model.get_output_embeddings() is None:
        raise SelfcondError(f"{type(model).__name__} has no LM head; load it with AutoModelForCausalLM")
    return model


def text_config(model: PreTrainedModel) -> Any:
    return model.config.get_text_config(decoder=True)


def check_adapters(model: PreTrainedModel) -> None:
    """Refuse an adapter that acts only when PEFT's own wrapper calls the model, since we call it directly."""
    for name, config in getattr(model, "peft_config", {}).items():
        if getattr(config, "alora_invocation_tokens", None) and _is_active(model, name):
            kind = "an activated LoRA"
        elif getattr(config, "peft_type", None) == "XLORA":
            kind = "an X-LoRA"
        else:
            continue
        raise SelfcondError(
            f"the adapter {name!r} is {kind}, which acts only when a PeftModel calls the model; use an "
            "ordinary LoRA, or call the PeftModel's own generate inside selfcond.conditioned"
        )


def _is_active(model: Any, adapter: str) -> bool:
    layers = (layer for layer in model.modules() if adapter in getattr(layer, "lora_A", ()))
    return any(adapter in layer.active_adapters and not layer.disable_adapters for layer in layers)


def context_length(model: PreTrainedModel) -> int | None:
    """Return the most tokens that the model takes, or None if its config states no limit."""
    config = text_config(model)
    length = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    if not length or length < 0:
        return None
    return min((_scaled_length(length, rope) for rope in _rope_parameters(model)), default=length)


def _scaled_length(length: int, rope: dict[str, Any]) -> int:
    """Scaled RoPE stretches the context by its factor, which a config's stated length may leave out."""
    if rope["rope_type"] not in ("linear", "dynamic", "yarn"):
        return length
    original = rope.get("original_max_position_embeddings") if rope["rope_type"] == "yarn" else None
    return max(length, int((original or length) * (rope.get("factor") or 1)))


def longest_text(model: PreTrainedModel) -> int:
    """Return the model's context length, or a default limit if its config states none."""
    return context_length(model) or DEFAULT_CONTEXT


def _rope_parameters(model: PreTrainedModel) -> list[dict[str, Any]]:
    """Return the RoPE parameters: one set for the whole model, or one for each type of layer."""
    rope = getattr(text_config(model), "rope_parameters", None) or {}
    return [kind for kind in (rope, *rope.values()) if isinstance(kind, dict) and "rope_type" in kind]


def has_dynamic_rope(model: PreTrainedModel) -> bool:
    return any(rope["rope_type"] == "dynamic" for rope in _rope_parameters(model))


def rope_switch(model: PreTrainedModel) -> int | None:
    """Return the length past which long or dynamic RoPE changes its frequencies, or None for other RoPE."""
    if has_dynamic_rope(model):
        return text_config(model).max_position_embeddings
    long = (rope for rope in _rope_parameters(model) if rope["rope_type"] == "longrope")
    return next((rope["original_max_position_embeddings"] for rope in long), None)


def describe_limit(model: PreTrainedModel) -> str:
    """Describe the limit from `longest_text`, for a message about a text that exceeds it."""
    if stated := context_length(model):
        return f"the model's context length of {stated:,}"
    return (
        f"the limit of {DEFAULT_CONTEXT:,} for a model that states no context length (set "
        "max_position_embeddings in its config to state one)"
    )


def embedding_weight(model: PreTrainedModel) -> torch.Tensor:
    weight = model.get_input_embeddings().weight
    assert isinstance(weight, torch.Tensor)
    return weight


def input_device(model: PreTrainedModel) -> torch.device:
    device = embedding_weight(model).device
    # If the embeddings are offloaded, accelerate moves the input.
    return torch.device("cpu") if device.type == "meta" else device


def check_vocabulary(model: PreTrainedModel, highest_id: int) -> None:
    if highest_id >= (size := len(embedding_weight(model))):
        raise SelfcondError(
            f"token id {highest_id} is outside the model's vocabulary of {size}; use its own tokenizer"
        )
