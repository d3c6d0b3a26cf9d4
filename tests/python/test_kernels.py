import pytest
import torch
from support.tensors import noise, same_bytes

import kvdepot
from kvdepot import kernels


def test_kv_goes_to_its_slots_and_back(device):
    _, keys, values = noise((7, 3, 2, 16), torch.bfloat16, device).unbind(1)
    heads_first = noise((2, 5, 2, 4, 16), torch.bfloat16, device)
    cache = heads_first.transpose(2, 3)
    slots = torch.tensor([19, 0, -1, 7, 8, 20, 3], device=device)
    valid = [0, 1, 3, 4, 6]
    expected = cache.reshape(2, 20, 2, 16).clone()
    expected[:, slots[valid]] = torch.stack([keys, values])[:, valid]

    kernels.scatter_kv(keys, values, *cache, slots)
    assert same_bytes(cache.reshape(2, 20, 2, 16), expected)
    gathered = torch.zeros(2, 7, 2, 16, dtype=torch.bfloat16, device=device)
    kernels.gather_kv(*gathered, *cache, slots)
    assert same_bytes(gathered[:, valid], torch.stack([keys, values])[:, valid])


@pytest.mark.parametrize("fp8", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_fp8_matches_torch(device, fp8):
    keys, values = torch.randn(2, 8, 2, 16, device=device)
    cache = torch.zeros(2, 2, 4, 2, 16, dtype=fp8, device=device)
    key_scales, value_scales = torch.tensor([[0.5, 0.25], [2, 4]], device=device)
    scales = {"key_scales": key_scales, "value_scales": value_scales}
    slots = torch.arange(8, device=device)

    kernels.scatter_kv(keys, values, *cache, slots, **scales)
    assert same_bytes(cache[0].flatten(0, 1), (keys / key_scales[:, None]).to(fp8))
    kernels.gather_kv(keys, rounded := torch.empty_like(values), *cache, slots, **scales)
    scale = value_scales[:, None]
    assert torch.equal(rounded, (values / scale).to(fp8).float() * scale)


def test_mla_joins_its_parts(device):
    latent, rotary = noise((3, 32), torch.float16, device), noise((3, 8), torch.float16, device)
    cache = torch.zeros(2, 4, 40, dtype=torch.float16, device=device)
    slots = torch.tensor([6, 1, 2], device=device)
    kernels.scatter_mla(latent, rotary, cache, slots)
    assert same_bytes(cache.flatten(0, 1)[slots], torch.cat([latent, rotary], 1))
    parts = torch.empty_like(latent), torch.empty_like(rotary)
    kernels.gather_mla(*parts, cache, slots)
    assert same_bytes(parts[0], latent) and same_bytes(parts[1], rotary)


def test_merged_halves_are_the_whole(device):
    scores, values = torch.randn(3, 5, 20, device=device), torch.randn(3, 20, 8, device=device)

    def state(part):
        output = scores[..., part].softmax(-1) @ values[:, part]
        return kernels.AttentionState(output.transpose(0, 1), scores[..., part].logsumexp(-1))

    merged = kernels.merge_attn_states(state(slice(7)), state(slice(7, 20)))
    torch.testing.assert_close(merged, state(slice(20)))


def test_bad_arguments_are_refused_by_name():
    rows, cache, slots = torch.zeros(2, 1, 8), torch.zeros(1, 4, 1, 8), torch.arange(2)
    with pytest.raises(kvdepot.Error, match="value_cache has 3 axes, but needs 4"):
        kernels.scatter_kv(rows, rows, cache, cache[0], slots)
    with pytest.raises(kvdepot.Error, match="key_cache"):
        kernels.scatter_kv(rows, rows, cache[..., :4], cache, slots)
    with pytest.raises(ValueError, match=r"slots must be a contiguous tensor of torch\.int64"):
        kernels.scatter_kv(rows, rows, cache, cache, slots.int())
    with pytest.raises(ValueError, match=r"torch\.float64; the kernels take float32"):
        kernels.scatter_kv(rows.double(), rows, cache, cache, slots)
    with pytest.raises(ValueError, match="put all on one GPU, or on the CPU"):
        kernels.scatter_kv(rows, rows, cache, cache, slots.to("meta"))
