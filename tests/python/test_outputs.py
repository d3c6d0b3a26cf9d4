import random

import pytest
import torch
from support.tensors import noise, same_bytes

import kvdepot
from kvdepot import Client, EngineGroup, Layer, Namespace
from kvdepot.outputs import MissingRowsError, ScheduledRequest, TokenOutputs

ROWS = {
    "hidden": ((6,), torch.bfloat16),
    "codes": ((2, 3), torch.int64),
    "score": ((), torch.float32),
}


def rows_of(tokens, device="cpu"):
    return {name: noise((tokens, *shape), dtype, device) for name, (shape, dtype) in ROWS.items()}


def run_step(outputs, requests, rows):
    outputs.announce(requests)
    return outputs.save(rows)


def assert_rows(actual, *parts):
    """Each part is a step's outputs, and the range of its rows."""
    for name in ROWS:
        assert same_bytes(actual[name], torch.cat([rows[name][a:b] for rows, a, b in parts]))


def test_a_hit_of_8_and_a_step_of_4_give_12_rows(device):
    outputs = TokenOutputs(ROWS, 8, 4, device)
    first, second = rows_of(10, device), rows_of(16, device)  # The second has 9 rows of padding.
    outputs.discard(run_step(outputs, [ScheduledRequest("a", [5, 2, 7], 0, 10)], first))
    requests = [ScheduledRequest("c", [0], 0, 3), ScheduledRequest("b", [5, 2, 1], 8, 4, hit=True)]
    result = outputs.materialize(run_step(outputs, requests, second))
    assert len(result["b"]["hidden"]) == 12
    assert_rows(result["b"], (first, 0, 8), (second, 3, 7))
    assert_rows(result["c"], (second, 0, 3))


def test_a_result_outlives_its_blocks_and_its_outputs(device):
    """Steps of random requests, which all reuse the same blocks before any is materialised."""
    chance = random.Random(1)
    outputs = TokenOutputs(ROWS, 6, 4, device)
    expected = {}
    for _ in range(20):
        blocks = chance.sample(range(6), 6)
        hit, tokens = chance.randrange(1, 12), chance.randrange(1, 12)
        first, second = rows_of(hit, device), rows_of(tokens, device)
        outputs.discard(run_step(outputs, [ScheduledRequest("a", blocks, 0, hit)], first))
        wants_prefix = chance.random() < 0.7
        reused = {name: rows.clone() for name, rows in second.items()}
        step = run_step(
            outputs, [ScheduledRequest("a", blocks, hit, tokens, hit=wants_prefix)], reused
        )
        for rows in reused.values():
            rows.zero_()
        expected[step] = (first, 0, hit * wants_prefix), (second, 0, tokens)
    for step in chance.sample(list(expected), len(expected)):
        assert_rows(outputs.materialize(step)["a"], *expected[step])


def test_rows_are_stored_and_hit_with_the_kv(daemon, device):
    def engine():
        outputs = TokenOutputs(ROWS, 8, 4, device)
        kv = Layer("kv", noise((8, 4, 16), torch.float16, device), ("page", "slot", "channel"))
        groups = [EngineGroup([kv], 4), outputs.group]
        client = Client(Namespace("test", "1"), groups, socket=daemon.socket)
        client.wait_until_attached(30)
        return outputs, client

    keys = kvdepot.keys_from_tokens(range(8), 4)
    first, second = rows_of(8, device), rows_of(4, device)
    outputs, client = engine()
    with client:
        outputs.discard(run_step(outputs, [ScheduledRequest("a", [3, 1], 0, 8)], first))
        client.store(keys, [[3, 1], [3, 1]]).wait()
    outputs, client = engine()
    with client:
        hit = client.lookup(keys).wait()
        assert client.load(keys, [[6, 0], [6, 0]], lease=hit.lease).wait().error is None
        step = run_step(outputs, [ScheduledRequest("b", [6, 0, 2], 8, 4, hit=True)], second)
        assert_rows(outputs.materialize(step)["b"], (first, 0, 8), (second, 0, 4))


def test_with_cuda_a_step_does_not_wait_for_the_stream(device):
    if device.type != "cuda":
        pytest.skip("only a GPU has streams")
    outputs = TokenOutputs(ROWS, 8, 4, device)
    requests, final = [ScheduledRequest("a", [3, 1], 0, 8)], rows_of(8, device)
    outputs.materialize(run_step(outputs, requests, rows := rows_of(8, device)))
    torch.cuda._sleep(4 * 10**9)
    for name in ROWS:
        rows[name].copy_(final[name])
    step = run_step(outputs, requests, rows)
    assert not torch.cuda.current_stream().query()
    assert_rows(outputs.materialize(step)["a"], (final, 0, 8))


def test_missing_rows_are_an_error(device):
    outputs = TokenOutputs(ROWS, 8, 4, device)

    def hit(blocks):
        requests = [ScheduledRequest("b", blocks, 8, 4, hit=True)]
        return outputs.materialize(run_step(outputs, requests, rows_of(4, device)))

    outputs.discard(run_step(outputs, [ScheduledRequest("a", [0, 1], 0, 8)], rows_of(8, device)))
    with pytest.raises(MissingRowsError, match="'b' lacks the rows of 4 tokens, from token 4"):
        hit([0, 5, 2])
    with pytest.raises(MissingRowsError, match="8 tokens, from token 0"):
        hit([1, 0, 2])
    outputs.announce([ScheduledRequest("never saved", [0], 0, 4)])
    with pytest.raises(MissingRowsError, match="4 tokens, from token 0"):
        hit([0, 1, 2])


def test_an_id_is_used_exactly_once():
    outputs = TokenOutputs(ROWS, 8, 4)
    requests = [ScheduledRequest("a", [0], 0, 4)]
    for first in (outputs.materialize, outputs.discard):
        first(step := run_step(outputs, requests, rows_of(4)))
        for again in (outputs.materialize, outputs.discard):
            with pytest.raises(ValueError, match=f"step {step} is unknown, or has been"):
                again(step)
    with pytest.raises(ValueError, match="step 99 is unknown"):
        outputs.materialize(99)
    with pytest.raises(RuntimeError, match="64 steps are open"):
        for _ in range(65):
            run_step(outputs, requests, rows_of(4))


def test_bad_steps_are_refused_by_name():
    outputs = TokenOutputs(ROWS, 8, 4)
    request = ScheduledRequest("a", [0], 0, 4)
    with pytest.raises(RuntimeError, match="no step is announced"):
        outputs.save(rows_of(4))
    with pytest.raises(ValueError, match="announced twice"):
        outputs.announce([request, request])
    with pytest.raises(ValueError, match="it needs 2 blocks"):
        outputs.announce([ScheduledRequest("a", [0], 2, 4)])
    with pytest.raises(ValueError, match="has a block outside"):
        outputs.announce([ScheduledRequest("a", [-1, 0], 4, 4, hit=True)])
    with pytest.raises(ValueError, match="the step needs 4 rows"):
        run_step(outputs, [request], rows_of(3))
    with pytest.raises(ValueError, match=r"'score' is torch\.float64"):
        run_step(outputs, [request], rows_of(4) | {"score": torch.zeros(4).double()})
    with pytest.raises(ValueError, match="but must be"):
        run_step(outputs, [request], {"hidden": rows_of(4)["hidden"]})
