"""Which engines and requests may share, and which are refused."""

import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
from support import releases
from support.engine import FULL, make_model_folder
from support.models import PRETRAINED
from vllm.config.multimodal import MultiModalConfig
from vllm.lora.request import LoRARequest

from kvdepot.vllm._scopes import Scopes
from kvdepot.vllm._settings import Settings

PROMPT = list(range(70))


def replace_in_place(file, contents):
    """Leaves the name, the size and the time of modification as they were."""
    before = file.stat()
    file.write_bytes(contents.ljust(before.st_size))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_weights_replaced_under_the_same_path_miss(start_engine, tmp_path):
    assert [start_engine().hit(PROMPT), start_engine().hit(PROMPT)] == [0, 64]
    replace_in_place(tmp_path / "model/model.safetensors", b"other")
    assert [start_engine().hit(PROMPT), start_engine().hit(PROMPT)] == [0, 64]


def test_a_link_turned_to_other_weights_misses(start_engine, tmp_path):
    start_engine().hit(PROMPT)
    shutil.rmtree(tmp_path / "model")
    (tmp_path / "model").symlink_to(make_model_folder(tmp_path / "second", b"other"))
    assert [start_engine().hit(PROMPT), start_engine().hit(PROMPT)] == [0, 64]


def test_unidentified_weights_share_only_within_a_run(start_engine):
    engine = start_engine(load_format="dummy")
    assert [engine.hit(PROMPT), engine.hit(PROMPT)] == [0, 64]
    assert start_engine(load_format="dummy").hit(PROMPT) == 0


@pytest.mark.skipif(releases.RELEASE < (0, 36), reason="this release cannot copy a peer's weights")
def test_weights_copied_from_another_engine_are_not_taken_for_the_files(start_engine):
    start_engine().hit(PROMPT)
    assert start_engine(model_share_config={"export": True}).hit(PROMPT) == 64
    assert start_engine(model_share_config={"peers": ["127.0.0.1:29700"]}).hit(PROMPT) == 0


def test_an_explicit_revision_identifies_them(start_engine):
    def hit(revision):
        return start_engine(load_format="dummy", settings={"revision": revision}).hit(PROMPT)

    assert [hit("a"), hit("b"), hit("a")] == [0, 0, 64]


def test_options_that_change_the_kv_miss(start_engine):
    start_engine().hit(PROMPT)
    assert start_engine(hf_overrides={"rms_norm_eps": 0.5}).hit(PROMPT) == 0
    assert start_engine(layout="LBNHC").hit(PROMPT) == 0


def test_a_model_hits_however_its_folder_is_spelled(start_engine, daemon, tmp_path, monkeypatch):
    """Failure case 41."""
    start_engine().hit(PROMPT)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "link").symlink_to("model")
    for path in (f"{tmp_path}/model/", "model", "./model//", "model/../model", "link"):
        assert start_engine(model=path).hit(PROMPT) == 64, path
    assert daemon.run("purge", "link/", "--yes").returncode == 0
    assert start_engine().hit(PROMPT) == 0


def test_copies_of_a_folder_share_under_one_name(start_engine, tmp_path):
    copy, other = make_model_folder(tmp_path / "copy"), make_model_folder(tmp_path / "other", b"2")
    hits = [
        start_engine(model=folder, settings={"model_name": "one"}).hit(PROMPT)
        for folder in (tmp_path / "model", copy, other)
    ]
    assert hits == [0, 64, 0]


def test_a_model_from_the_hub_hits_from_its_cached_folder(start_engine):
    """That is the path which vLLM takes with HF_HUB_OFFLINE."""
    folder = Path(huggingface_hub.hf_hub_download(PRETRAINED, "config.json")).parent
    assert [start_engine(model=each).hit(PROMPT) for each in (PRETRAINED, folder)] == [0, 64]


def test_a_cached_folder_that_was_edited_is_not_its_commit(start_engine, tmp_path):
    folder = tmp_path / "models--some--model/snapshots" / ("a" * 40)
    folder.parent.mkdir(parents=True)
    start_engine(model=make_model_folder(folder)).hit(PROMPT)
    replace_in_place(folder / "model.safetensors", b"other")
    assert [start_engine(model=folder).hit(PROMPT) for _ in range(2)] == [0, 64]


def test_a_commit_hash_identifies_only_a_model_from_the_hub(start_engine):
    config = start_engine().scheduler.vllm_config
    request = SimpleNamespace(resumable=False, mm_features=[], lora_request=None)

    def scope(model, revision):
        config.model_config.model, config.model_config.revision = model, revision
        config.kv_transfer_config.engine_id += " again"
        return Scopes(config, Settings()).of(request)

    folder, first, second = config.model_config.model, "a" * 40, "b" * 40
    assert scope("some/model", first) == scope("some/model", first) != scope("some/model", second)
    assert scope("some/model", "main") != scope("some/model", "main")
    assert scope(folder, first) == scope(folder, second) != scope("some/model", first)


def test_images_share_only_if_they_are_hashed_and_processed_alike(start_engine):
    config = start_engine().scheduler.vllm_config
    request = SimpleNamespace(resumable=False, mm_features=["an image"], lora_request=None)

    def scope(**options):
        config.model_config.multimodal_config = MultiModalConfig(**options)
        return Scopes(config, Settings()).of(request)

    assert scope() == scope() != scope(mm_processor_kwargs={"max_pixels": 4})
    assert scope(mm_processor_cache_gb=0) is None


def test_an_adapter_replaced_under_the_same_path_and_name_misses(start_engine, tmp_path):
    folder = make_model_folder(tmp_path / "adapter", b"first adapter")

    def hits(engine, number=1, times=2):
        lora = LoRARequest("tuned", number, str(folder))
        return [engine.hit(PROMPT, lora_request=lora) for _ in range(times)]

    start_engine().hit(PROMPT)
    assert hits(start_engine()) == [0, 64]
    running = start_engine()
    assert hits(running, number=5) == [64, 64]

    replace_in_place(folder / "model.safetensors", b"other")
    assert hits(running, number=5) == [0, 0]  # It may have either version.
    assert hits(running, number=6) == [0, 64]  # Loaded anew, but we did not see when.
    assert hits(start_engine()) == [0, 64]
    assert hits(start_engine()) == [64, 64]


def test_an_adapter_without_files_needs_a_revision(start_engine):
    def hit(load_inplace=False, **revisions):
        lora = LoRARequest("tuned", 1, "someone/tuned", load_inplace=load_inplace)
        return start_engine(settings={"adapter_revisions": revisions}).hit(
            PROMPT, lora_request=lora
        )

    assert [hit(), hit(), hit(tuned="1"), hit(tuned="2"), hit(tuned="1")] == [0, 0, 0, 0, 64]
    assert hit(tuned="1", load_inplace=True) == 0


def test_a_token_chooses_the_tenant(start_engine, daemon, tmp_path):
    daemon.kill()
    daemon.start(f"tenants:\n  a:\n    token: {'a' * 32}\n  b:\n    token: {'b' * 32}\n")
    (tmp_path / "token").write_text("a" * 32 + "\n")
    choices = [{"token": "a" * 32}, {"token": "b" * 32}, {"token_file": str(tmp_path / "token")}]
    assert [start_engine(settings=each).hit(PROMPT) for each in choices] == [0, 0, 64]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"settings": {"lookup_timeout": 0}}, "'lookup_timeout' must be from"),
        ({"settings": {"sockett": "a"}}, "no setting 'sockett'; did you mean 'socket'"),
        ({"settings": {"transfer_timeout": "5"}}, "'transfer_timeout' is a str; make it a float"),
        ({"settings": {"transfer_timeout": 0}}, "must be from 0.001 to 600"),
        ({"settings": {"chunk_tokens": 24}}, "must be a multiple of 16"),
        ({"prefix_caching_hash_algo": "xxhash"}, "need a cryptographic hash, not xxhash"),
        ({"layers": (FULL, releases.recurrent(cached=False))}, "--enable-prefix-caching"),
        ({"layers": (releases.unknown_kind(),)}, "which blocks a RSWA"),
    ],
)
def test_what_cannot_be_served_is_refused_at_the_start(start_engine, options, message):
    with pytest.raises(ValueError, match=message):
        start_engine(**options)
