import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from support import models
from support.daemon import Daemon
from support.models import GREEDY, STORY, WINDOW, load_model, plain_generate
from support.tensors import same_bytes

from kvdepot.transformers import PrefixCache


def random_prompt(tokens, device="cpu"):
    return torch.randint(3, 512, (1, tokens)).to(device)


@pytest.fixture(scope="module")
def two_processes(tmp_path_factory):
    """The prompts, what this process generated from them, and what another did afterwards."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(models.PRETRAINED)
    torch.manual_seed(0)
    prompts = {
        "pretrained": tokenizer(STORY, return_tensors="pt").input_ids,
        "windowed": random_prompt(85),
    }
    files = [tmp_path_factory.mktemp(name) / "file" for name in ("prompts", "results")]
    torch.save(prompts, files[0])
    with Daemon() as daemon:
        first = models.generate_each(daemon.socket, prompts)
        subprocess.run([sys.executable, models.__file__, daemon.socket, *files], check=True)
    return prompts, first, torch.load(files[1])


@pytest.mark.parametrize("name", ["pretrained", "windowed"])
def test_a_second_process_gets_the_same_bits_and_tokens(two_processes, name):
    model = load_model(name)
    prompt, first, second = (each[name] for each in two_processes)
    missed, first_tokens, first_hidden, first_kv = first
    hit, tokens, hidden, kv = second
    assert (missed, hit) == (0, (prompt.shape[1] - 1) // 16 * 16)
    assert hit >= 80

    # The reference is the model alone, reading the prompt in one pass as the first process did.
    expected = plain_generate(model, prompt)
    assert len(expected[0, -12:].unique()) > 3
    assert torch.equal(first_tokens, expected) and torch.equal(tokens, expected)
    with torch.no_grad():
        reference = model.base_model(prompt, use_cache=True)
    assert same_bytes(hidden[:hit], reference.last_hidden_state[0, :hit])
    torch.testing.assert_close(hidden, first_hidden, rtol=1e-3, atol=1e-3)

    computed = len(hidden) - hit
    assert computed == expected.shape[1] - 1 - hit < WINDOW - 1
    for ours, theirs in zip(kv, first_kv, strict=True):
        assert same_bytes(ours[..., :-computed, :], theirs[..., :-computed, :])


@pytest.mark.parametrize("name", ["full", "windowed"])
def test_a_conversation_and_a_branch_resume(daemon, device, name):
    model = load_model(name).to(device)
    prompt = random_prompt(70, device)
    with PrefixCache(model, socket=daemon.socket, max_tokens=128, hidden_states=True) as cache:
        answer = cache.generate(prompt, **GREEDY).sequences
        cache.generate(random_prompt(128, device), max_new_tokens=1)  # Overwrites the buffer.
        next_turn = torch.cat([answer, random_prompt(9, device)], 1)
        branch = torch.cat([prompt[:, :40], random_prompt(30, device)], 1)
        too_long = torch.cat([prompt, random_prompt(80, device)], 1)
        for each, hit in [(next_turn, 80), (branch, 32), (too_long, 64), (too_long, 128)]:
            run = cache.generate(each, **GREEDY)
            assert run.hit_tokens == hit
            assert torch.equal(run.sequences, plain_generate(model, each))
            with torch.no_grad():
                expected = model.base_model(run.sequences[:, :-1]).last_hidden_state[0]
            torch.testing.assert_close(run.hidden_states, expected.cpu(), rtol=1e-3, atol=1e-3)


def test_only_equal_weights_settings_and_salts_share(daemon):
    prompt = random_prompt(40)

    def hit(model, salt="", **options):
        with PrefixCache(model, socket=daemon.socket, max_tokens=64, **options) as cache:
            return cache.generate(prompt, salt=salt, max_new_tokens=1).hit_tokens

    assert [hit(load_model("full")), hit(load_model("full"))] == [0, 32]
    assert hit(load_model("full"), salt="another") == 0
    assert hit(load_model("full", rms_norm_eps=0.1)) == 0
    tuned = load_model("full")
    tuned.model.layers[1].mlp.up_proj.weight.data[3, 3] += 1
    assert hit(tuned) == 0
    assert [hit(tuned, revision=name) for name in ("a", "b", "a")] == [0, 0, 32]


def test_a_model_is_listed_and_purged_under_its_name(daemon):
    with PrefixCache(load_model("pretrained"), socket=daemon.socket, max_tokens=64) as cache:
        cache.generate(random_prompt(40), max_new_tokens=1)
        assert models.PRETRAINED in daemon.run("namespaces").stdout
        assert "Purged 2 objects" in daemon.run("purge", models.PRETRAINED, "--yes").stdout


def test_without_a_daemon_everything_is_computed(daemon):
    model, prompt = load_model("windowed"), random_prompt(40)
    with PrefixCache(model, socket=daemon.socket, max_tokens=64) as cache:
        first = cache.generate(prompt, **GREEDY)
        daemon.kill()
        second = cache.generate(prompt, **GREEDY)
    assert second.hit_tokens == 0
    assert torch.equal(second.sequences, first.sequences)


def test_the_result_can_be_used_as_the_models_own(daemon):
    model, prompt = load_model("full"), random_prompt(40)
    tokenizer = transformers.AutoTokenizer.from_pretrained(models.PRETRAINED)
    as_dict = {"return_dict_in_generate": True, "output_scores": True, **GREEDY}
    tensor, output = plain_generate(model, prompt), model.generate(prompt, **as_dict)
    with PrefixCache(model, socket=daemon.socket, max_tokens=64) as cache:
        result = cache.generate(prompt, **GREEDY)
        assert torch.equal(result, tensor) and torch.equal(result[0, 40:], tensor[0, 40:])
        assert (len(result), result.shape, result.tolist()) == (1, tensor.shape, tensor.tolist())
        assert [row.tolist() for row in result] == tensor.tolist()
        assert tokenizer.batch_decode(result) == tokenizer.batch_decode(tensor)
        assert result.scores is None
        assert pickle.loads(pickle.dumps(result)).tolist() == tensor.tolist()

        result = cache.generate(prompt, **as_dict)
        assert result.hit_tokens == 32
        assert list(result) == list(result.keys()) == list(output) and "scores" in result
        assert torch.equal(result[0], tensor) and torch.equal(result["sequences"], tensor)
        torch.testing.assert_close(result.scores, output.scores, rtol=1e-3, atol=1e-3)
        with pytest.raises(AttributeError, match="score"):
            _ = result.score
        steps = cache.generate(prompt, output_hidden_states=True, **GREEDY).hidden_states
        assert len(steps) == GREEDY["max_new_tokens"]


def test_calls_from_several_threads_do_not_mix(daemon):
    model, prompts = load_model("windowed"), [random_prompt(50) for _ in range(4)] * 2
    with PrefixCache(model, socket=daemon.socket) as cache, ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda prompt: cache.generate(prompt, **GREEDY), prompts))
    assert sum(each.hit_tokens for each in results) == 4 * 48
    assert all(map(torch.equal, results, (plain_generate(model, each) for each in prompts)))


def test_an_argument_of_a_wrong_type_is_named(daemon):
    model, prompt = load_model("full"), random_prompt(40)
    for name, value in [("model", "gpt2"), ("max_tokens", "64"), ("revision", 1), ("socket", None)]:
        with pytest.raises(TypeError, match=f"^{name} is of type {type(value).__name__}; give"):
            PrefixCache(**{"model": model, name: value})
    with PrefixCache(model, socket=daemon.socket, max_tokens=64) as cache:
        for name, value in [
            ("input_ids", "Hello"),
            ("input_ids", prompt.tolist()),
            ("input_ids", transformers.BatchEncoding({"input_ids": prompt})),
            ("input_ids", prompt.float()),
            ("attention_mask", [[1] * 40]),
            ("salt", 7),
        ]:
            with pytest.raises(TypeError, match=f"^{name} .*; give"):
                cache.generate(**{"input_ids": prompt, name: value})
        with pytest.raises(ValueError, match="give one row"):
            cache.generate(prompt[:, :0])


def test_what_keys_cannot_cover_is_refused(daemon):
    model, prompt = load_model("full"), random_prompt(40)
    with PrefixCache(model, socket=daemon.socket, max_tokens=64) as cache:
        for options, message in [
            ({"attention_mask": (torch.arange(40) > 2)[None]}, "attention_mask is not an option"),
            ({"position_ids": torch.arange(40)[None]}, "position_ids is not an option"),
            ({"pixel_values": [torch.zeros(3, 4, 4)]}, "pixel_values is not an option"),
            ({"num_beams": 2}, "leave out beams"),
            ({"prompt_lookup_num_tokens": 3}, "leave out assisted decoding"),
        ]:
            with pytest.raises(ValueError, match=message):
                cache.generate(prompt, max_new_tokens=4, **options)
        with pytest.raises(ValueError, match="give one row"):
            cache.generate(prompt.repeat(2, 1))
        with torch.autocast("cpu"), pytest.raises(ValueError, match="autocast changes"):
            cache.generate(prompt)
        model.load_state_dict(model.state_dict())
        with pytest.raises(RuntimeError, match="weights have changed"):
            cache.generate(prompt)
    assert daemon.status()["holdings"]["objects"] == 0

    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10000.0}
    with pytest.raises(ValueError, match="'dynamic' RoPE"):
        PrefixCache(load_model("full", rope_parameters=rope), socket=daemon.socket)
    config = transformers.Lfm2Config(**models.SMALL, layer_types=["conv", "full_attention", "conv"])
    with pytest.raises(ValueError, match="layer 0 keeps a LinearAttentionLayer"):
        PrefixCache(transformers.Lfm2ForCausalLM(config).eval(), socket=daemon.socket)
