"""Tiny random models of each family, with windows, chunks and scalings that a short text runs past."""

from copy import deepcopy
from typing import NamedTuple

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.models import BOS, EOS

SIZES = {"vocab_size": 264, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"max_position_embeddings": 256, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": EOS}
SIZES |= {"initializer_range": 0.2}
HEADS = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
WINDOW = HEADS | {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
LOCAL = {"num_local_experts": 4, "num_experts_per_tok": 2}
GROUPED = ROUTED | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
LATENT = {
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 8,
}
LATENT |= {"intermediate_size": 48, "num_key_value_heads": 4}
DELTA = HEADS | {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"]}
DELTA |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}
GEMMA4 = WINDOW | {"vocab_size_per_layer_input": 264, "hidden_size_per_layer_input": 8}
LLAMA4 = HEADS | LOCAL | {"intermediate_size_mlp": 48, "attention_chunk_size": 8, "no_rope_layers": [1, 0]}
LLAMA4 |= {"floor_scale": 4, "attn_scale": 1.0}
LONG = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [2.0, 4, 6, 8]}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, "original_max_position_embeddings": 16}
EYES = {"hidden_size": 16, "intermediate_size": 32}
VIT = EYES | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}
QWEN_EYES = EYES | {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 16}


class Family(NamedTuple):
    model_type: str
    settings: dict
    vision: dict | None = None


FAMILIES = {
    "Llama": Family("llama", HEADS | {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}),
    "Qwen3": Family("qwen3", HEADS),
    "Gemma 2": Family("gemma2", WINDOW | {"attn_logit_softcapping": 2.0}),
    "Gemma 3": Family("gemma3_text", WINDOW),
    "Gemma 4": Family(
        "gemma4_text",
        GEMMA4
        | {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": WINDOW["layer_types"] * 2},
    ),
    "Mistral": Family("mistral", HEADS | {"sliding_window": 8}),
    "Ministral 3": Family("ministral3", HEADS | {"rope_parameters": YARN | {"llama_4_scaling_beta": 1.0}}),
    "Phi": Family("phi", HEADS),
    "Phi-3, long context": Family(
        "phi3", HEADS | {"original_max_position_embeddings": 16, "rope_parameters": LONG}
    ),
    "OLMo 3": Family("olmo3", WINDOW),
    "GLM-4": Family("glm4", HEADS),
    "Granite": Family("granite", HEADS | {"residual_multiplier": 0.5, "attention_multiplier": 0.3}),
    "SmolLM3": Family("smollm3", HEADS | {"no_rope_layers": [1, 0]}),
    "Falcon": Family("falcon", {}),
    "Mixtral": Family("mixtral", HEADS | LOCAL),
    "Qwen2 MoE": Family(
        "qwen2_moe", HEADS | ROUTED | {"num_experts": 4, "shared_expert_intermediate_size": 16}
    ),
    "Qwen3 MoE": Family("qwen3_moe", HEADS | ROUTED | {"num_experts": 4}),
    "OLMoE": Family("olmoe", HEADS | {"num_experts": 4, "num_experts_per_tok": 2}),
    "GLM-4.5": Family("glm4_moe", HEADS | GROUPED),
    "DeepSeek-V3": Family("deepseek_v3", LATENT | GROUPED),
    "gpt-oss": Family("gpt_oss", WINDOW | LOCAL | {"intermediate_size": 32}),
    "Llama 4": Family("llama4_text", LLAMA4),
    "Gemma 4 MoE": Family(
        "gemma4_text",
        GEMMA4
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16},
    ),
    "Qwen3-Next": Family(
        "qwen3_next", DELTA | ROUTED | {"num_experts": 4, "shared_expert_intermediate_size": 16}
    ),
    "Granite 4": Family(
        "granitemoehybrid",
        HEADS | LOCAL | MAMBA | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 16},
    ),
    "LFM2": Family("lfm2", HEADS | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 16}),
    "Mamba": Family("mamba", {"state_size": 8}),
    "Gemma 3, with vision": Family("gemma3", WINDOW, VIT),
    "Mistral 3": Family("mistral3", HEADS | {"model_type": "mistral"}, VIT | {"model_type": "pixtral"}),
    "Qwen3-VL": Family(
        "qwen3_vl",
        HEADS | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}},
        QWEN_EYES | {"deepstack_visual_indexes": [0]},
    ),
    "Llama 4, with vision": Family(
        "llama4",
        LLAMA4,
        VIT | {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
    ),
    "Qwen3.5": Family("qwen3_5", DELTA, QWEN_EYES),
}


def build(name, **changes):
    model_type, settings, vision = FAMILIES[name]
    if model_type not in CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")
    settings = deepcopy(SIZES | settings | changes)
    torch.manual_seed(0)
    if vision:
        config = AutoConfig.for_model(model_type, text_config=settings, vision_config=dict(vision))
        return AutoModelForImageTextToText.from_config(config).eval()
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings)).eval()
