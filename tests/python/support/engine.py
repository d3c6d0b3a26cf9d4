"""vLLM's real scheduler, cache planner, tensors and connector calls, around a pretend model."""

import copy
import json
import pickle
from collections import Counter, deque
from contextlib import nullcontext

from vllm import SamplingParams
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_utils
from vllm.v1.kv_cache_interface import KVCacheLayout
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.utils import allocate_kv_cache

import support.cpu_platform  # noqa: F401
from support import releases
from support.daemon import eventually
from support.pretend_model import PretendModel, next_token
from support.releases import BLOCK

FULL = releases.full()
MLA = releases.latent()
WINDOW = releases.window(40)
LOCAL = releases.chunked_local(48)
MAMBA = releases.recurrent()
PAGE_BYTES = BLOCK * 2 * 8 * 2  # Of FULL: tokens, heads, K and V's channels, bytes.

SCHEDULER = "kvdepot.vllm.scheduler.KvdepotScheduler"


def make_model_folder(folder, weights=b"first weights", **changes):
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "bfloat16"}
    config |= changes
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").write_bytes(weights)
    return folder


class Engine:
    """The model checks every byte that it would attend to, so a wrong load fails `step`."""

    may_misread = False  # Then a wrong byte makes all that is computed from it wrong instead.
    full_graph = False  # As when a CUDA graph is replayed: no forward context, and no hooks.
    layers_without_hook = ()

    def __init__(
        self,
        model,
        socket,
        layers=(FULL, FULL),
        *,
        blocks=128,
        layout="LBHNC",
        kernel_block=None,
        role="kv_both",
        settings=None,
        in_multi_connector=False,
        gpu_calls=False,  # Calls the connector as the GPU's runner does, which holds results back.
        other_machine=None,  # The socket of the daemon that the second half of the ranks use.
        kv_heads=None,  # The model's, if a token's KV is to depend on its head and not on the rank.
        dcp_size=1,
        **arguments,
    ):
        transfer = {
            "kv_connector": "KvdepotConnector",
            "kv_connector_module_path": "kvdepot.vllm.connector",
            "kv_role": role,
            "kv_connector_extra_config": {"socket": socket, "chunk_tokens": 32, **(settings or {})},
        }
        if in_multi_connector:
            transfer = {
                "kv_connector": "MultiConnector",
                "kv_role": role,
                "kv_connector_extra_config": {"connectors": [transfer]},
            }
        arguments = {
            "enable_prefix_caching": False,
            "max_num_batched_tokens": 64,
            "max_num_seqs": 8,
            "max_model_len": 256,
            **arguments,
        }
        overlapped = arguments.pop("overlapped", False)
        config = EngineArgs(
            model=str(model),
            skip_tokenizer_init=True,
            enforce_eager=True,
            block_size=BLOCK,
            num_gpu_blocks_override=blocks,
            kv_transfer_config=KVTransferConfig(**transfer),
            **arguments,
        ).create_engine_config()
        config.scheduler_config.async_scheduling = overlapped  # The CPU platform turns it off.
        config.parallel_config.decode_context_parallel_size = dcp_size  # It has no back end for it.
        config.cache_config.kv_cache_layout = layout
        config.cache_config.num_gpu_blocks = blocks
        config.cache_config.mamba_block_size = BLOCK
        if not releases.HAS_MANAGERS:  # vLLM sets this when it knows the model to be a hybrid.
            config.cache_config.mamba_cache_mode = "align"
        self._depth = config.max_concurrent_batches

        whole_cache, caches = _plan(config, layers)
        sizes = kv_cache_utils.resolve_kv_cache_block_sizes(whole_cache, config)
        self.ranks, self.models = [], []
        for rank, cache in enumerate(caches):
            kernel_blocks = [
                kernel_block or releases.params_of(group)[1] for group in cache.kv_cache_groups
            ]
            tensors = allocate_kv_cache(cache, "cpu", KVCacheLayout[layout], kernel_blocks)
            tp_size = config.parallel_config.tensor_parallel_size
            if kv_heads:
                model = PretendModel(cache, tensors, 0, rank % tp_size * kv_heads // tp_size)
            else:
                model = PretendModel(cache, tensors, rank // cache.kv_tp_replicas)
            model.dcp_rank, model.dcp_size = rank % dcp_size, dcp_size
            self.models.append(model)
            socket = other_machine if 2 * rank >= len(caches) else None
            self.ranks.append(_start_rank(config, rank, cache, tensors, gpu_calls, socket))
        self.scheduler = config.scheduler_config.get_scheduler_cls()(
            vllm_config=config,
            kv_cache_config=whole_cache,
            structured_output_manager=StructuredOutputManager(config),
            block_size=sizes[0],
            hash_block_size=sizes[1],
            **releases.WITH_STATS,
        )
        kv_cache_utils.init_none_hash(sha256)
        self._hasher = kv_cache_utils.get_request_block_hasher(
            sizes[1], sha256, config.num_hash_lookahead_tokens
        )
        self._aggregator = KVOutputAggregator(len(caches))
        self._in_flight = deque()
        self._tokens = {}
        self.computed = Counter()  # Tokens, for each request.
        self.misread = Counter()  # Steps, for each request.
        self.stats = Counter()
        self.hit_sources = Counter()  # Tokens, as vLLM reports them.

    def close(self):
        self.scheduler.shutdown()
        for rank in self.ranks:
            rank.kv_connector.shutdown()

    def add(self, prompt, new_tokens=1, prompt_logprobs=None, limits=None, **options):
        params = SamplingParams(
            max_tokens=new_tokens,
            ignore_eos=True,
            prompt_logprobs=prompt_logprobs,
            extra_args={"kv_transfer_params": limits},
        )
        name = str(len(self._tokens))
        request = Request(name, list(prompt), params, None, block_hasher=self._hasher, **options)
        self._tokens[name] = tokens = list(prompt)
        for _ in range(new_tokens):
            tokens.append(next_token(tokens))
        self.scheduler.add_request(request)
        return request

    def add_hit(self, prompt, new_tokens=1):
        """Returns a request that has been looked up, so that its load is sent in the next step."""
        request = self.add(prompt, new_tokens)
        while self.scheduler.connector.get_num_new_matched_tokens(request, 0)[0] is None:
            pass
        return request

    def abort(self, request):
        self.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)

    def step(self):
        """As in vLLM, an output is taken only when as many steps are in flight as may be."""
        if releases.has_work(self.scheduler):
            plan = self.scheduler.schedule()
            self._in_flight.append((plan, self._execute(plan)))
            if len(self._in_flight) < self._depth:
                return
        if self._in_flight:
            outputs = self.scheduler.update_from_output(*self._in_flight.popleft())
            for each in outputs.values():
                if each.scheduler_stats:
                    stats = each.scheduler_stats.kv_connector_stats or {}
                    self.stats.update(stats.get("KvdepotConnector", stats))
                    if hits := each.scheduler_stats.connector_prefix_cache_stats:
                        self.hit_sources.update(hits.hits_by_source)

    def step_until(self, condition):
        eventually(lambda: condition() or self.step(), pause=0.0005)

    def drain(self):
        """Steps for as long as vLLM would, and checks that every block has come back."""
        self.step_until(lambda: not self.scheduler.has_requests() and not self._in_flight)
        pool = self.scheduler.kv_cache_manager.block_pool
        assert pool.get_num_free_blocks() == pool.num_gpu_blocks - 1
        assert all(block.ref_cnt == 0 for block in pool.blocks[1:])

    def hit(self, prompt, new_tokens=1, **options):
        """Serves one request, and returns how many of its tokens were never computed."""
        request = self.add(prompt, new_tokens, **options)
        self.drain()
        self.assert_answered(request)
        return request.num_tokens - 1 - self.computed[request.request_id]

    def assert_answered(self, request):
        assert request.status == RequestStatus.FINISHED_LENGTH_CAPPED
        assert list(request.all_token_ids) == self._tokens[request.request_id]

    def _execute(self, plan):
        manager = self.scheduler.kv_cache_manager
        (jobs,) = getattr(plan.kv_connector_metadata, "metadata", [plan.kv_connector_metadata])
        for load in jobs.loads + jobs.pass_loads:
            written = [manager.block_pool.blocks[i] for ids in load.blocks for i in ids if i > 0]
            assert all(each.block_hash is None for each in written), "a load writes a shared block"
        work, sampled = {}, {}
        for name, count in plan.num_scheduled_tokens.items():
            request = self.scheduler.requests[name]
            end = request.num_computed_tokens
            work[name] = self._tokens[name][:end], end - count, manager.get_block_ids(name)
            sampled[name] = [self._tokens[name][end]] if end >= request.num_tokens else []
            self.computed[name] += count
        wrong = set()
        for rank, model in zip(self.ranks, self.models, strict=True):
            wrong |= self._forward(rank, model, plan, work)
        assert self.may_misread or not wrong, f"requests {wrong} read wrong KV"
        for name in wrong:
            self.misread[name] += 1
            sampled[name] = [token + 1 for token in sampled[name]]
            for model in self.models:
                model.spoil(*work[name])
        outputs = []
        for rank in self.ranks:
            output = releases.output_of(sampled)
            take = hasattr(rank, "transfer_results_taker") and rank.transfer_results_taker()
            output.kv_connector_output = rank.post_forward(plan.finished_req_ids)
            if take:
                take(output)
            outputs.append(pickle.loads(pickle.dumps(output)))
        return self._aggregator.aggregate(outputs)

    def _forward(self, rank, model, plan, work):
        def before_layer(name):
            if not self.full_graph and name not in self.layers_without_hook:
                rank.kv_connector.wait_for_layer_load(name)

        received = copy.copy(plan)
        received.kv_connector_metadata = pickle.loads(pickle.dumps(plan.kv_connector_metadata))
        model.prepare(plan.new_block_ids_to_zero or (), plan.kv_cache_block_copies or ())
        with nullcontext() if self.full_graph else set_forward_context({}, rank.vllm_config):
            rank.pre_forward(received)
            wrong = model.forward(work, before_layer)
        model.export_states(work, getattr(plan, "mamba_prefill_checkpoints", None) or {})
        return wrong


def _plan(config, layers):
    """A later pipeline stage has the last layer alone."""
    parallel = config.parallel_config
    named = [(f"model.layers.{i}.attn", layer) for i, layer in enumerate(layers)]
    stages = [named] if parallel.pipeline_parallel_size == 1 else [named[:-1], named[-1:]]
    ranks = [dict(stage) for stage in stages for _ in range(parallel.tensor_parallel_size)]
    return releases.plan_caches(config, ranks)


def _start_rank(config, rank, cache, tensors, gpu_calls, socket):
    config = pickle.loads(pickle.dumps(config))
    config.parallel_config.rank = rank
    if socket:
        config.kv_transfer_config.kv_connector_extra_config["socket"] = socket
    connector = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, cache)
    kv_transfer_state._KV_CONNECTOR_AGENT = connector
    runner_side = releases.runner_side(config, cache, tensors, gpu_calls)
    kv_transfer_state._KV_CONNECTOR_AGENT = None
    if hasattr(connector, "on_kv_cache_ready"):
        connector.on_kv_cache_ready()
    return runner_side
