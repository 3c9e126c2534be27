"""Plain torch for the C++ ops that vLLM's CUDA wheel lacks on a CPU.

The model runner is the GPU's, on Triton's slow interpreter. VLLM_ON_CPU_FAST=1 takes vLLM's torch form of it.
"""

import os

import torch
import torch.nn.functional as F


def store(key, value, key_cache, value_cache, slots, *args, **kwargs):
    live = slots >= 0
    block, at = slots[live] // key_cache.shape[2], slots[live] % key_cache.shape[2]
    key_cache[block, :, at], value_cache[block, :, at] = key[: len(slots)][live], value[: len(slots)][live]


def attend(query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **kwargs):
    assert not kwargs["softcap"] and kwargs["sliding_window"] == -1
    starts, size = query_start_loc.tolist(), key_cache.shape[2]
    for begin, end, length, blocks in zip(starts, starts[1:], seq_lens.tolist(), block_table, strict=False):
        keys, values = (
            cache[blocks[: -(-length // size)].long()].transpose(0, 1).flatten(1, 2)[:, :length]
            for cache in (key_cache, value_cache)
        )
        mask = torch.arange(length) <= torch.arange(length - (end - begin), length)[:, None]
        queries = query[begin:end].transpose(0, 1)
        attended = F.scaled_dot_product_attention(queries, keys, values, mask, scale=scale, enable_gqa=True)
        output[begin:end] = attended.transpose(0, 1)


def mix(output, hidden, gate_up, down, gate_up_bias, down_bias, weights, chosen, activation, *args):
    from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask

    assert gate_up_bias is None and down_bias is None and activation == "silu"
    gate, up = torch.einsum("th,eih->tei", hidden, gate_up).chunk(2, -1)
    each = torch.einsum("tei,ehi->teh", F.silu(gate) * up, down)
    picked = each[torch.arange(len(hidden))[:, None], chosen.long()]
    output.copy_((picked * weights[..., None]).sum(1))
    if (padding := get_moe_padding_mask(len(hidden))) is not None:
        output[padding] = 0  # on CUDA, a router sends padding to no expert


class Steps:
    """The CPU runner's bookkeeping, by vLLM's names, for greedy requests."""

    def gather_block_table_cpu(tables, output, rows, *args):
        output[: len(rows)] = tables[rows]

    def compute_slot_mapping_cpu(tables, slots, rows, starts, positions, size, is_on, padding):
        owner, _ = _tokens(rows, starts)
        at = positions[: len(owner)]
        slots.fill_(padding)[: len(owner)] = tables[owner, at // size] * size + at % size

    def prepare_prefill_inputs_cpu(ids, next_ids, rows, starts, texts, prompt_lengths, done):
        owner, offset = _tokens(rows, starts)
        ids[: len(owner)] = texts[owner, done[owner] + offset]

    def prepare_pos_seq_lens_cpu(rows, starts, done, positions, lengths):
        owner, offset = _tokens(rows, starts)
        positions[: len(owner)] = done[owner] + offset
        lengths.zero_()[: len(rows)] = done[rows] + starts[: len(rows) + 1].diff()

    def combine_sampled_and_draft_tokens_cpu(ids, rows, sampled, starts, lengths, prompt_lengths, *args):
        last, decoding = starts[1 : len(rows) + 1].long() - 1, lengths[: len(rows)] > prompt_lengths[rows]
        ids[last[decoding]] = sampled.view(-1)[rows[decoding]].to(ids.dtype)
        return last

    def get_prompt_logprobs_token_ids_cpu(count, starts, rows, done, texts):
        owner, offset = _tokens(rows, starts)
        return texts[owner, done[owner] + offset + 1].long()

    def gumbel_sample_cpu(logits, rows, temperatures, *args):
        assert not temperatures[rows].any()
        return logits.argmax(-1)

    def post_update_cpu(rows, done, sampled, counts, new, is_new, rejected, starts, texts, lengths):
        done[rows] += starts[: len(rows) + 1].diff()
        rows, new = rows[is_new > 0], new[is_new > 0, 0]
        sampled.view(-1)[rows], texts[rows, lengths[rows]] = new.to(sampled.dtype), new.to(texts.dtype)
        lengths[rows] += 1


def _tokens(rows, starts):
    """Each token's row, and its place among the row's tokens in this step."""
    counts = starts[: len(rows) + 1].diff()
    first = starts[: len(rows)].repeat_interleave(counts)
    return rows.repeat_interleave(counts), torch.arange(len(first)) - first


def register():
    if os.environ.get("VLLM_TARGET_DEVICE") != "cpu":
        return
    from vllm import _cpu_ops as ops
    from vllm.model_executor.custom_op import CustomOp
    from vllm.model_executor.layers.fused_moe.experts import cpu_moe
    from vllm.model_executor.models import registry
    from vllm.platforms.cpu import CpuPlatform

    registry._run_in_subprocess = lambda call: call()  # that only keeps CUDA from starting, and takes 20 s
    CpuPlatform.uses_standalone_cpu_model_runner = staticmethod(lambda: os.getenv("VLLM_ON_CPU_FAST") == "1")
    if CpuPlatform.uses_standalone_cpu_model_runner():
        torch.compiler.set_stance("force_eager")  # even an eager engine would compile that runner's sampler
    CustomOp.default_on = staticmethod(lambda: False)  # each then takes its own torch form
    ops.cpu_attn_reshape_and_cache, ops.cpu_attention_with_kv_cache = store, attend
    vars(ops).update({name: op for name, op in vars(Steps).items() if name.endswith("_cpu")})
    ops.cpu_attn_get_scheduler_metadata = lambda **kwargs: None
    cpu_moe.cpu_fused_moe, cpu_moe.cpu_prepack_moe_weight = mix, lambda weight, isa: weight
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    for name in ("gelu_new", "gelu_fast", "gelu_quick"):  # looked up when a layer is built, and never called
        setattr(torch.ops._C, name, None)
