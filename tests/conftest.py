import gc
import os
import signal

import pytest
import torch
from hypothesis import settings

import distrl
from distrl.networks import graphs
from tests.support import QUICK
from tests.tape import Tape

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)


def pytest_configure():
    # For the whole session, so that it holds in fixtures that several tests share.
    for name in ("DISTRL_COMMAND", "DISTRL_SCRIPT", "RAY_ADDRESS"):
        os.environ.pop(name, None)
    # A shell's background job starts with SIGINT ignored, and the tests send it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # As the command does: at the usual rate, collecting garbage slows imports and ONNX export.
    gc.set_threshold(50_000)


def pytest_collection_modifyitems(items):
    """The slow tests start first, and the quick ones fill in until all workers end together."""
    items.sort(key=lambda item: item.get_closest_marker("slow") is None)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """Each device, with a graph: on the CPU, a recorded tape stands in for it."""
    monkeypatch.setitem(graphs.KINDS, "cpu", Tape)
    return request.param


@pytest.fixture
def train():
    """Trains a small network in one process."""

    def train(settings=None, env=None, preset="dqn", **options):
        return distrl.train(preset, QUICK | (settings or {}), env=env, progress=False, **options)

    return train


@pytest.fixture
def offline_trackers(monkeypatch, tmp_path):
    quiet = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true", "WANDB_MODE": "offline"}
    quiet |= {"WANDB_ERROR_REPORTING": "false", "WANDB_BASE_URL": "http://127.0.0.1:9"}
    quiet |= {
        "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db",
        "WANDB_X_DISABLE_STATS": "true",
    }
    quiet |= {f"WANDB_{name}_DIR": str(tmp_path / name) for name in ("CACHE", "CONFIG", "DATA")}
    for name, value in quiet.items():
        monkeypatch.setenv(name, value)
