"""Lets the official vLLM wheel generate greedily on a CPU: pass `Worker` as its worker class.

That wheel has all of the CPU engine but its compiled kernels. These are their plainest forms.
"""

import torch
from vllm import _cpu_ops
from vllm.v1.worker.cpu_worker import CPUWorker

import support.cpu_platform  # noqa: F401


class Worker(CPUWorker):
    pass


def kernel(function):
    assert hasattr(_cpu_ops, function.__name__)
    setattr(_cpu_ops, function.__name__, function)


def batch(states, starts):
    """Each request's row in the runner's state, and the range of its tokens in the step."""
    return zip(states.tolist(), starts.tolist(), starts[1:].tolist(), strict=False)


torch.ops._C.init_cpu_memory_env = lambda nodes: None


@kernel
def prepare_prefill_inputs_cpu(ids, next_tokens, states, starts, tokens, prompt_lengths, computed):
    for state, start, end in batch(states, starts):
        if computed[state] < prompt_lengths[state]:
            ids[start:end] = tokens[state, computed[state] :][: end - start]


@kernel
def prepare_pos_seq_lens_cpu(states, starts, computed, positions, lengths):
    lengths.zero_()
    for row, (state, start, end) in enumerate(batch(states, starts)):
        lengths[row] = computed[state] + end - start
        positions[start:end] = torch.arange(computed[state], lengths[row])


@kernel
def combine_sampled_and_draft_tokens_cpu(ids, states, sampled, starts, lengths, prompt_lengths, *_):
    for row, (state, _, end) in enumerate(batch(states, starts)):
        if lengths[row] > prompt_lengths[state]:
            ids[end - 1] = sampled[state]
    return starts[1 : len(states) + 1].long() - 1


@kernel
def gather_block_table_cpu(tables, output, states, block_counts, rows):
    for row, state in enumerate(states):
        output[row, : block_counts[state]] = tables[state, : block_counts[state]]


@kernel
def compute_slot_mapping_cpu(tables, slots, states, starts, positions, block_size, enabled, pad):
    slots.fill_(pad)
    for state, start, end in batch(states, starts):
        own = positions[start:end]
        slots[start:end] = tables[state, own // block_size] * block_size + own % block_size


@kernel
def gumbel_sample_cpu(logits, *_):
    return logits.argmax(-1)


@kernel
def post_update_cpu(states, computed, last, _, sampled, counts, rejected, starts, tokens, lengths):
    for row, state in enumerate(states.tolist()):
        if state >= 0 and counts[row]:
            last[state] = tokens[state, lengths[state]] = sampled[row, 0]
            lengths[state] += 1
        if state >= 0 and starts is not None:
            computed[state] += starts[row + 1] - starts[row]


@kernel
def cpu_attn_get_scheduler_metadata(**_):
    return None


@kernel
def cpu_attn_reshape_and_cache(keys, values, key_cache, value_cache, slots, *_, **__):
    blocks, places = slots // key_cache.shape[2], slots % key_cache.shape[2]
    key_cache[blocks, :, places], value_cache[blocks, :, places] = keys, values


@kernel
def cpu_attention_with_kv_cache(
    *, query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, **options
):
    block_size, window = key_cache.shape[2], options["sliding_window"]
    for row, start, end in batch(torch.arange(len(seq_lens)), query_start_loc):
        length = int(seq_lens[row])
        reach = window if window > 0 else length
        seen = torch.arange(max(length - (end - start) - reach + 1, 0), length)
        distance = torch.arange(length - (end - start), length)[:, None] - seen
        places = block_table[row, seen // block_size], slice(None), seen % block_size
        inputs = query[start:end], key_cache[places], value_cache[places]
        output[start:end] = torch.nn.functional.scaled_dot_product_attention(
            *(each.transpose(0, 1) for each in inputs),
            attn_mask=(distance >= 0) & (distance < reach),
            scale=options["scale"],
            enable_gqa=True,
        ).transpose(0, 1)
