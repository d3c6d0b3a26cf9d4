"""What the tests do differently in each release of vLLM."""

import dataclasses
from importlib.metadata import version

import torch
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import kv_cache_planning as planning
from vllm.v1.core import kv_cache_utils
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.gpu import kv_connector as gpu_runner

RELEASE = tuple(map(int, version("vllm").split(".")[:2]))
BLOCK = 16
# Before this, a layer's spec also said which of its blocks are kept.
HAS_MANAGERS = RELEASE >= (0, 35)
WITH_STATS = {"collect_stats" if RELEASE >= (0, 35) else "log_stats": True}
_STATE = {"block_size": BLOCK, "shapes": ((4, 32),), "dtypes": (torch.float32,)}


def _layer(manager, spec, params, **shape):
    shape = {
        "block_size": BLOCK,
        "num_kv_heads": 2,
        "head_size": 4,
        "dtype": torch.bfloat16,
    } | shape
    if HAS_MANAGERS:
        return getattr(managers, manager).layer_config(specs.AttentionSpec(**shape), **params)
    return getattr(specs, spec)(**shape, **params)


def full(**shape):
    return _layer("FullAttentionManager", "FullAttentionSpec", {}, **shape)


def window(tokens, **shape):
    return _layer("SlidingWindowManager", "SlidingWindowSpec", {"sliding_window": tokens}, **shape)


def chunked_local(tokens):
    params = {"attention_chunk_size": tokens}
    return _layer("ChunkedLocalAttentionManager", "ChunkedLocalAttentionSpec", params)


def unknown_kind():
    return _layer("RSWAManager", "RSWASpec", {"rswa_window": 32})


def latent():
    spec = specs.MLAAttentionSpec(
        block_size=BLOCK, num_kv_heads=1, head_size=16, dtype=torch.bfloat16, max_tp_shards=1
    )
    return managers.FullAttentionManager.layer_config(spec) if HAS_MANAGERS else spec


def recurrent(cached=True, **params):
    if HAS_MANAGERS:
        spec = specs.MambaSpec(**_STATE)
        return managers.MambaManager.layer_config(spec, enable_prefix_caching=cached, **params)
    return specs.MambaSpec(**_STATE, mamba_cache_mode="align" if cached else "none")


def params_of(group):
    """What says which of a group's blocks are kept, and its block size."""
    if HAS_MANAGERS:
        return dataclasses.asdict(group.manager_config.params), group.block_size
    spec = group.kv_cache_spec
    params = {field.name: getattr(spec, field.name) for field in dataclasses.fields(spec)}
    return {name: value for name, value in params.items() if value is not None}, spec.block_size


def plan_caches(config, ranks):
    """The scheduler's KVCacheConfig, and one for each rank, given the layers of each."""
    groups = planning.get_global_kv_cache_groups(config, ranks)
    arguments = config, ranks, [1 << 30] * len(ranks), groups
    if RELEASE >= (0, 36):
        return planning.plan_kv_cache(*arguments)
    caches = planning.get_kv_cache_configs(*arguments)
    return kv_cache_utils.generate_scheduler_kv_cache_config(caches), caches


def has_work(scheduler):
    return scheduler.should_schedule() if RELEASE >= (0, 35) else scheduler.has_requests()


def output_of(sampled):
    rows = {name: row for row, name in enumerate(sampled)}
    index = {"req_id_to_index": rows} if RELEASE < (0, 34) else {}
    return ModelRunnerOutput(list(sampled), sampled_token_ids=list(sampled.values()), **index)


def runner_side(config, cache, tensors, gpu_calls):
    """What a model runner calls the connector through."""
    if gpu_calls and RELEASE >= (0, 36):
        return gpu_runner.ActiveKVConnector(config, cache, tensors, output_copy_stream=None)
    if gpu_calls or RELEASE < (0, 34):
        return gpu_runner.ActiveKVConnector(config, tensors)
    from vllm.v1.worker.cpu import kv_connector as cpu_runner

    return cpu_runner.ActiveKVConnector(config, tensors)
