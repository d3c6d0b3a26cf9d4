import os

import pytest
import torch
from support.daemon import Daemon

# vLLM reads these when it is imported. Its scheduler is the same on every device.
os.environ["VLLM_TARGET_DEVICE"] = "cpu"
os.environ["VLLM_NO_USAGE_STATS"] = "1"
# One thread makes a model's arithmetic the same in every process.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


@pytest.fixture
def daemon():
    with Daemon() as running:
        yield running


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return torch.device(request.param)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def start_engine(daemon, tmp_path):
    """Starts vLLM's scheduler and ranks on the model in tmp_path, as often as it is called."""
    from support.engine import Engine, make_model_folder

    usual = make_model_folder(tmp_path / "model")
    engines = []

    def start(*layers, model=usual, **options):
        engines.append(Engine(model, daemon.socket, *layers, **options))
        return engines[-1]

    yield start
    for engine in engines:
        engine.close()
