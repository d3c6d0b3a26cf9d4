"""With share_across_tp, an engine hits what one of another tensor-parallel size stored."""

import pytest
import torch
from support import releases
from support.daemon import Daemon
from support.engine import FULL, MAMBA, MLA, make_model_folder

from kvdepot.vllm._heads import heads_in

PROMPT = list(range(200))
SHARED = {"share_across_tp": True}
SIZES = (1, 2, 4, 8)


@pytest.fixture
def start(start_engine, tmp_path):
    folders = {
        heads: make_model_folder(tmp_path / str(heads), num_key_value_heads=heads)
        for heads in (1, 2, 8)
    }

    def start(size, heads=8, window=40, settings=SHARED, **options):
        shape = {"num_kv_heads": max(heads // size, 1)}
        layers = releases.full(**shape), releases.window(window, **shape)
        return start_engine(
            (MLA, MLA) if heads == 1 else layers,
            model=folders[heads],
            tensor_parallel_size=size,
            kv_heads=heads,
            settings=settings,
            **options,
        )

    return start


@pytest.mark.parametrize("heads", [8, 2, 1], ids=["split", "replicated", "MLA"])
def test_every_size_hits_what_every_other_stored(daemon, start, heads):
    layouts = ["LBHNC", "LBNHC", "BLNHC", "LBHNC"]
    engines = [start(size, heads, layout=it) for size, it in zip(SIZES, layouts, strict=True)]
    stored = []
    for number, engine in enumerate(engines):
        assert engine.hit([number, *PROMPT]) == 0
        stored.append(daemon.status()["counters"]["stored_bytes"] - sum(stored))
    assert len(set(stored)) == 1
    for engine in engines:
        assert [engine.hit([number, *PROMPT], new_tokens=2) for number in range(4)] == [192] * 4


def test_an_engine_on_two_machines_shares_too(daemon, start):
    start(1).hit(PROMPT)
    with Daemon() as other:
        engine = start(4, other_machine=other.socket)
        assert [engine.hit(PROMPT), engine.hit(PROMPT)] == [0, 192]
        assert start(2, other_machine=other.socket).hit(PROMPT) == 192


@pytest.mark.parametrize("window", [64, 12])
def test_it_is_off_by_default_and_turning_it_on_loses_nothing(start, window):
    def hit(size, **settings):
        return start(size, window=window, settings={"chunk_tokens": 0} | settings).hit(PROMPT)

    assert hit(2) == 0
    assert hit(4) == 0
    assert hit(2, **SHARED, former_keys=False, tenant="another") == 0
    assert hit(1, **SHARED, former_keys=False, model_name="another") == 0
    assert hit(2, **SHARED) == 192  # From what the first stored, which is now stored by head.
    assert hit(8, **SHARED) == 192


def test_what_cannot_be_cut_by_head_is_refused(start, start_engine):
    with pytest.raises(ValueError, match="recurrent state cannot be cut by head"):
        start_engine((FULL, MAMBA), settings=SHARED, enable_prefix_caching=True)
    with pytest.raises(ValueError, match="splits tokens, not heads"):
        start(2, heads=1, dcp_size=2)
    with pytest.raises(ValueError, match=r"cannot tell which head .* as the model has 32"):
        start_engine((releases.full(num_kv_heads=1),), settings=SHARED, tensor_parallel_size=2)
    config = start(1).ranks[0].vllm_config
    with pytest.raises(ValueError, match="into heads of plain keys and values"):
        heads_in("a", getattr(FULL, "spec", FULL), torch.zeros(4, 2, 16, 9), config)
