"""SGLang's server on a CPU. Its child processes import this too, and so get the same kernels.

SGLang's plain attention back end lacks something for each MODEL_KIND but "full"; this adds it.
"""

import os
import runpy

import torch


def convolve(inputs, state, weight):
    """`inputs` is [channel, token]. `state` has the tokens before them, and gets the last."""
    padded = torch.cat([state.to(inputs.dtype), inputs], 1)
    state.copy_(padded[:, -state.shape[1] :])
    return torch.conv1d(padded[None], weight[:, None], groups=len(weight))[0]


def prefill(inputs, weight, bias, *, query_start_loc, cache_indices, conv_states, **options):
    outputs = []
    for row, slot in enumerate(cache_indices):
        if not options["has_initial_state"][row]:
            conv_states[slot] = 0
        own = inputs[:, query_start_loc[row] : query_start_loc[row + 1]]
        outputs.append(convolve(own, conv_states[slot], weight))
    return torch.cat(outputs, 1)


def decode(inputs, states, weight, bias, *, conv_state_indices, **_):
    rows = zip(inputs, conv_state_indices, strict=True)
    return torch.stack([convolve(own[:, None], states[slot], weight)[:, 0] for own, slot in rows])


def in_window_pool(attend):
    """The torch_native back end writes a window layer to its own slots, but reads the full ones."""

    def translated(backend, query, output, keys, values, slots, *arguments, **options):
        if options["sliding_window_size"] is not None:
            slots = backend.runner_ids.ids_in(torch_native.IdSpaceKind.SLIDING_WINDOW, slots.long())
        return attend(backend, query, output, keys, values, slots, *arguments, **options)

    return translated


if os.environ["MODEL_KIND"] == "windowed":
    from sglang.srt.layers.attention import torch_native_backend as torch_native

    for name in ("_run_sdpa_forward_extend", "_run_sdpa_forward_decode"):
        backend = torch_native.TorchNativeAttnBackend
        setattr(backend, name, in_window_pool(getattr(backend, name)))
elif os.environ["MODEL_KIND"] == "latent":
    from sglang.srt.models.deepseek_common import attention_backend_handler as handlers

    absorbed = handlers.AttnForwardMethod.MLA
    handlers.AttentionBackendRegistry.register("torch_native", lambda *_: absorbed)
elif os.environ["MODEL_KIND"] == "recurrent":
    from sglang.srt.models import lfm2

    lfm2.causal_conv1d_fn, lfm2.causal_conv1d_update = prefill, decode

if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
