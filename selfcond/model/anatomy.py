"""Plain facts about a causal language model, whatever it is wrapped in."""

from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from selfcond.errors import SelfcondError

Tokenizer = PreTrainedTokenizerBase
DEFAULT_CONTEXT = 8192  # attention can take memory by the square of a text's length, so some limit is needed


def unwrap(model: Any) -> PreTrainedModel:
    """The transformers model inside torch.compile's and PEFT's wrappers. LoRA layers stay in it."""
    while not isinstance(model, PreTrainedModel):
        if hasattr(model, "_orig_mod"):
            model = model._orig_mod
        elif hasattr(model, "get_base_model") and not model.active_peft_config.is_prompt_learning:
            model = model.get_base_model()
        else:
            raise SelfcondError(
                f"expected a transformers causal language model, not {type(model).__name__}; load one with "
                "AutoModelForCausalLM"
            )
    if model.config.is_encoder_decoder:
        raise SelfcondError(f"{type(model).__name__} is an encoder-decoder; use a causal language model")
    # Some decoders' configs carry is_decoder=False too; their attention layers tell the truth.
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


def context_length(model: PreTrainedModel) -> int | None:
    """The most tokens the model takes, or None where it states no limit."""
    config = text_config(model)
    length = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    return length if length and length > 0 else None


def longest_text(model: PreTrainedModel) -> int:
    """The most tokens that a text may have: the model's context length, or a default where it states none."""
    return context_length(model) or DEFAULT_CONTEXT


def rope_switch(model: PreTrainedModel) -> int | None:
    """The length past which long RoPE turns a whole text by other angles, if the model has it."""
    rope = getattr(text_config(model), "rope_parameters", None) or {}
    kinds = [kind for kind in (rope, *rope.values()) if isinstance(kind, dict)]  # it may differ by layer
    return next(
        (k["original_max_position_embeddings"] for k in kinds if k.get("rope_type") == "longrope"), None
    )


def describe_limit(model: PreTrainedModel) -> str:
    """`longest_text`, for a message about a text that is past it."""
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
    return torch.device("cpu") if device.type == "meta" else device  # offloaded: accelerate moves the input


def check_vocabulary(model: PreTrainedModel, highest_id: int) -> None:
    if highest_id >= (size := len(embedding_weight(model))):
        raise SelfcondError(
            f"token id {highest_id} is outside the model's vocabulary of {size}; use its own tokenizer"
        )
