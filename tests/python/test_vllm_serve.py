"""`vllm serve` generates through the connector, with its own prefix cache off."""

import re

import pytest
import torch
import transformers
from support.daemon import eventually
from support.engine import SCHEDULER
from support.machines import two_machines
from support.models import PRETRAINED, STORY, load_model, plain_generate
from support.vllm_server import complete, serve, serve_on

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def answer_of(model, prompt):
    return plain_generate(model, torch.tensor([prompt]))[0, len(prompt) :].tolist()


@pytest.mark.parametrize("name", ["pretrained", "windowed"])
def test_a_prompt_hits_after_a_restart(daemon, tmp_path, name):
    model = load_model(name)
    if name == "pretrained":
        path, flags = PRETRAINED, ()
        prompt = transformers.AutoTokenizer.from_pretrained(path)(STORY).input_ids
    else:
        path, flags = str(tmp_path), ("--tensor-parallel-size", "2")
        prompt = torch.randint(3, 512, (85,)).tolist()
        model.save_pretrained(path)
    expected = answer_of(model, prompt)

    with serve(daemon, path, *flags) as http:
        assert complete(http, prompt) == (0, expected)
        daemon.holds(pending_transfers=0)
    with serve(daemon, path, *flags) as http:
        assert complete(http, prompt) == (64, expected)
        loaded = re.search(
            r"^vllm:kvdepot_loaded_bytes_total.* (.+)", http.get("/metrics").text, re.M
        )
        assert float(loaded[1]) == daemon.status()["counters"]["loaded_bytes"] > 0
        daemon.kill()
        assert complete(http, prompt) == (0, expected)


def test_a_load_by_layer_fails_on_one_rank_and_then_succeeds(daemon, tmp_path):
    model = load_model("windowed")
    model.save_pretrained(tmp_path)
    other, prompt = torch.randint(3, 512, (2, 85)).tolist()
    expected = answer_of(model, prompt)
    flags = "--tensor-parallel-size", "2", "--scheduler-cls", SCHEDULER

    with serve(daemon, str(tmp_path), *flags, worker="failing_load", by_layer=True) as http:

        def count(name):
            metrics = http.get("/metrics").text
            return float(re.search(rf"^vllm:{name}_total.* (.+)", metrics, re.M)[1])

        assert complete(http, prompt) == (0, expected)
        for _ in range(2):
            complete(http, other[:30])  # Overwrites what the prompt has left in the free blocks.
            daemon.holds(pending_transfers=0)
            assert complete(http, prompt) == (64, expected)
        assert (count("kvdepot_failed_loads"), count("kvdepot_loads")) == (1, 3)
        assert count("num_preemptions") == 1


def test_two_ranks_hit_what_one_stored(daemon, tmp_path):
    model, prompt = load_model("windowed"), torch.randint(3, 512, (85,)).tolist()
    model.save_pretrained(tmp_path)
    for ranks, hit in [("1", 0), ("2", 64)]:
        flags = "--tensor-parallel-size", ranks
        with serve(daemon, str(tmp_path), *flags, share_across_tp=True) as http:
            assert complete(http, prompt) == (hit, answer_of(model, prompt))
            daemon.holds(pending_transfers=0)


@pytest.mark.parametrize("split", ["--tensor-parallel-size", "--pipeline-parallel-size"])
def test_an_engine_on_two_machines(tmp_path, split):
    # With four layers, each stage of a pipeline has one of each kind.
    model = load_model("windowed", layer_types=["sliding_attention", "full_attention"] * 2)
    model.save_pretrained(tmp_path)
    first, second = torch.randint(3, 512, (2, 200)).tolist()

    with two_machines() as machines:
        here, there = (each.daemon for each in machines)

        def flags_of(number):
            place = "--nnodes", "2", "--node-rank", str(number)
            return split, "2", *place, "--master-addr", machines[0].address

        def hit(prompt):
            tokens, answer = complete(http, prompt)
            assert answer == answer_of(model, prompt)
            return tokens

        def store_while_away(away, prompt):
            """Only the other daemon gets the windows, which end at the last two chunks."""
            assert away.run("drain").returncode == 0
            assert hit(prompt) == 0
            for each in (here, there):
                each.holds(pending_transfers=0, leases=0)
            assert away.run("resume").returncode == 0

        with serve_on(machines, str(tmp_path), flags_of) as http:
            assert hit(first) == 0
            store_while_away(there, second[:65])
            store_while_away(there, second)  # Here, 1, 2, 5 and 6 chunks can be resumed.
            store_while_away(here, second[:129])  # There, 3 and 4 can.
            store_while_away(here, second[:40])  # And 1, which is all that both have.
        with serve_on(machines, str(tmp_path), flags_of) as http:
            assert [hit(first), hit(second)] == [192, 32]
            for daemon in (there, here):
                assert daemon.status()["counters"]["loaded_bytes"] > 0
                daemon.kill()
                assert hit(first) == 0
                daemon.start()
                eventually(lambda: hit(first) == 192)
            for each in (here, there):
                each.holds(pending_transfers=0, leases=0)


def test_data_parallel_engines_each_use_their_own_machines_daemon(tmp_path):
    model, prompt = load_model("full"), torch.randint(3, 512, (85,)).tolist()
    model.save_pretrained(tmp_path)
    with two_machines() as machines:

        def flags_of(number):
            place = ["--data-parallel-start-rank", "1"] if number else []
            sizes = "--data-parallel-size", "2", "--data-parallel-size-local", "1"
            return *sizes, *place, "--data-parallel-address", machines[0].address

        with serve_on(machines, str(tmp_path), flags_of) as http:
            for number, machine in enumerate(machines):
                for hit in (0, 64):
                    answer = complete(http, prompt, {"X-data-parallel-rank": str(number)})
                    assert answer == (hit, answer_of(model, prompt))
                    machine.daemon.holds(pending_transfers=0)
                assert machine.daemon.status()["counters"]["hit_tokens"] == 64
