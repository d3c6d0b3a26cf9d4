"""The options of an engine that change the KV of the same weights.

Every option about the model or its execution counts, and every variable of SGLang's that is set,
unless it is listed here as harmless. So a new option costs hits at worst.
"""

import os
from fnmatch import fnmatchcase
from typing import Any

import msgspec
from sglang.srt import runtime_context as context
from sglang.srt.arg_groups.fields import exec_, mm, model
from sglang.srt.environ import envs

from kvdepot.connector.options import model_options, plain

_SECTIONS = (
    model.Model,
    exec_.ExecDeterministic,
    exec_.ExecFeatures,
    exec_.ExecKernel,
    exec_.ExecMamba,
    exec_.ExecMoe,
    mm.Mm,
)
_HARMLESS = """
    model_path revision load_format context_length download_dir model_checksum engine_info_*
    remote_instance_* startup_weight_load_mode weight_cache_* weight_loader_*
    *watermark* enable_*_cpu_backup enable_custom_logit_processor enable_fp32_lm_head
    enable_return_* return_* sampling_* grammar_backend *flashinfer_autotune*
    disable_mamba_decode_tracking mamba_max_states_per_path mamba_track_interval
    deepep_config deepep_mode elastic_ep_* enable_eplb ep_* eplb_* expert_* init_expert_location
    mooncake_ib_device allow* media_url_* mm_*_num mm_*_size_mb limit_mm_data_per_request
    SGLANG_RUN_ID SGLANG_BUILD_* SGLANG_IMAGE_TAG *_DIR *_HOST *_IP *_PORT *_PATH *_URL
    *_KEY *_PASSWORD *_SECRET *_TOKEN *DEBUG* *HEALTH* *LOG_* *LOGGING* *METRIC* *PROFILE*
    *TIMEOUT* *TRACE* *_AFFINITY *_NUMA_* SGLANG_DISAGGREGATION_*
"""


def keyed_options(model_config: Any) -> dict[str, object]:
    """Their values by name, in a form that is equal in every process."""
    bags = {"model": context.get_model(), "mm": context.get_mm()}
    options: dict[str, object] = {}
    for section in _SECTIONS:
        path = section._NS_PATH
        bag = bags.get(path) or getattr(context.get_exec(), path.removeprefix("exec."))
        options |= {it.name: plain(getattr(bag, it.name)) for it in msgspec.structs.fields(section)}
    options |= {name: value for name, value in os.environ.items() if hasattr(envs, name)}
    options["enable_quant_communications"] = context.get_exec().comm.enable_quant_communications

    patterns = _HARMLESS.split()
    keyed = {
        name: value
        for name, value in options.items()
        if not any(fnmatchcase(name, pattern) for pattern in patterns)
    }
    keyed["dtype"] = str(model_config.dtype)
    keyed["model"] = model_options(model_config.hf_config.to_dict(), model_config.context_len)
    return keyed
