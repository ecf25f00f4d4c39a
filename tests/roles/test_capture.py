"""Updates as a graph: a real one on a GPU, and a recorded tape on the CPU."""

import contextlib
import gc
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

import distrl
from distrl.agent import Batch, value_at
from distrl.agents import Dqn, Iqn, Naf, Sac, Xqc
from distrl.agents.dqn import QLearner
from distrl.envs.spaces.actions import ContinuousActions, DiscreteActions
from distrl.envs.spaces.codec import Codec
from distrl.envs.spaces.parts import Part
from distrl.errors import InputError
from distrl.networks import devices, graphs
from distrl.networks.tape import accelerator
from distrl.roles.learner.capture import NotCaptured, capture
from docs.examples.td3 import Td3
from tests import tiny
from tests.agents.making import builder_of, trained_by
from tests.support import curve

PARTS = (
    Part(("eye",), "image", (36, 36), "uint8", scale=1 / 255),
    Part(("speed",), "vector", (3,), "float32"),
)
ACTIONS = {
    "discrete": DiscreteActions((), "int64", (0,), (3,)),
    "continuous": ContinuousActions((2,), "float32", (-1, -1), (1, 1)),
}
FALLING = {"start": 1e-3, "end": 1e-4, "steps": 30}
ENCODERS = """
import torch

class Dropping(torch.nn.Dropout):
    def __init__(self, space):
        super().__init__(0.2)

class Peeking(Dropping):
    def forward(self, features):
        features = super().forward(features)
        return features if features.sum() >= -1e9 else -features
"""


def make(device, kind=Dqn, precision="fp32", encoder="auto", **learner):
    periods = {} if kind in (Td3, Xqc) else {"tau": None, "target_every_updates": 7}
    periods |= {"noisy": True} if kind is Iqn else {}
    learner = {"batch_size": 4, "lr": FALLING} | learner
    codec = Codec(PARTS, ACTIONS[kind.actions[0]])
    builder = builder_of(kind, codec, {"hidden": [16], "encoder": encoder}, learner, **periods)
    return trained_by(builder, True, device, precision)


def batches(device, name="discrete"):
    rng = np.random.default_rng(0)
    while True:
        sides = [
            {
                part.key: rng.integers(256, size=(4, 1, *part.shape)).astype(part.dtype)
                for part in PARTS
            }
            for _ in range(2)
        ]
        fields = {
            field: rng.random(4, np.float32) for field in ("reward", "discount", "importance")
        }
        fields["action"] = ACTIONS[name].random(rng, 4)
        now, then, fields = devices.Transfer(torch.device(device)).send(*sides, fields)
        yield Batch(now, then, **fields)


def state_of(model, trainer):
    return tree_leaves([model.state_dict(), trainer.state_dict()])


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (Dqn, {}),
        (Naf, {}),
        (Td3, {}),
        (Sac, {}),
        (Xqc, {}),
        (Iqn, {}),
        (Iqn, {"encoder": "impala"}),
        (Sac, {"precision": "bf16"}),
        (Dqn, {"optimizer": "rmsprop"}),
        (Dqn, {"precision": "bf16"}),
    ],
)
def test_thirty_replays_equal_eager_updates_with_a_falling_rate_and_target_copies(
    device, kind, settings
):
    outcomes = []
    for replays in (False, True):
        (model, trainer), errors = make(device, kind, **settings), []
        eager = trainer.work
        with devices.arithmetic(torch.device(device), "auto"):
            for env_steps, batch in zip(range(30), batches(device, kind.actions[0]), strict=False):
                trainer.observe(batch.observation)
                if replays and env_steps == 0:
                    capture(model, trainer, batch, env_steps)
                errors.append(trainer.update(batch, env_steps))
        assert (trainer.work is not eager) == replays
        outcomes.append([torch.stack(errors).cpu(), trainer.metrics(), *state_of(model, trainer)])
    torch.testing.assert_close(*outcomes, atol=0, rtol=0)


class FloatRate(QLearner):
    def update(self, batch, progress):
        self.optimizer.lr = value_at(self.optimizer.schedule, progress.env_steps)
        return super().update(batch, progress)


class Rebinding(QLearner):
    def __init__(self, agent, policy):
        super().__init__(agent, policy)
        self.register_buffer("total", torch.zeros(()))

    def update(self, batch, progress):
        self.total = self.total + batch.reward.sum()
        return super().update(batch, progress)


class Reading(QLearner):
    def update(self, batch, progress):
        float(batch.reward.sum())
        return super().update(batch, progress)


class Foreign(QLearner):
    def __init__(self, agent, policy):
        super().__init__(agent, policy)
        self.other = torch.optim.SGD(policy.parameters())


@pytest.mark.parametrize(
    ("learner", "why"),
    [
        (FloatRate, "differ in model"),
        (Rebinding, "differ in trainer.module.total"),
        (Reading, "the capture failed"),
        (Foreign, "none of torch.optim"),
    ],
)
def test_what_a_graph_would_get_wrong_is_caught_and_the_state_is_as_it_was(device, learner, why):
    class Claiming(Dqn):
        def make_learner(self, policy):
            return learner(self, policy)

    (model, trainer), supply = make(device, Claiming), batches(device)
    for env_steps in range(3):
        trainer.update(next(supply), env_steps)
    before, random = state_of(model, trainer), devices.generator(torch.device(device)).get_state()
    with pytest.raises(NotCaptured, match=why):
        capture(model, trainer, next(supply), 3)
    np.testing.assert_equal(state_of(model, trainer), before)
    assert torch.equal(devices.generator(torch.device(device)).get_state(), random)
    assert torch.rand(2, device=device).max() < 1


def run_with(train, device, graph, encoder, preset="dqn", env=tiny.Noise):
    Path("encoders.py").write_text(ENCODERS)
    settings = {"learner.device": device, "learner.cuda_graph": graph, "stop.steps": 300}
    settings |= {"network.encoder": f"encoders.py:{encoder}", "learner.optimizer": "rmsprop"}
    return train(settings | {"learner.lr": FALLING | {"steps": 300}}, env, preset)


def policy_of(run):
    return (run.path / "last.safetensors").read_bytes()


@pytest.mark.parametrize(("preset", "env"), [("dqn", tiny.Noise), ("naf", tiny.Bowl)])
def test_a_run_with_the_graph_equals_one_without_even_with_dropout(
    train, device, preset, env, monkeypatch
):
    monkeypatch.setattr(accelerator, "EAGER_CALLS", 10**9)  # A CPU's tape rounds in its own way.
    eager, replayed = (
        run_with(train, device, one, "Dropping", preset, env) for one in (False, True)
    )
    assert (eager.summary["device"]["graph"], replayed.summary["device"]["graph"]) == (False, True)
    assert policy_of(eager) == policy_of(replayed)
    assert curve(eager, "learner/loss") == curve(replayed, "learner/loss")


def test_auto_falls_back_with_one_warning_and_true_fails(train, device, capsys):
    eager, fallen = (run_with(train, device, one, "Peeking") for one in (False, "auto"))
    assert capsys.readouterr().err.count("updates run eagerly, since the capture failed") == 1
    assert not fallen.summary["device"]["graph"]
    assert policy_of(eager) == policy_of(fallen)
    with pytest.raises(
        InputError, match=r"cuda_graph is true, but the capture failed.*Set it to auto"
    ):
        run_with(train, device, True, "Peeking")


def test_a_run_that_diverges_at_once_is_not_blamed_on_the_graph(train, device):
    settings = {"learner.device": device, "learner.cuda_graph": True, "learner.lr": 1e30}
    with pytest.raises(distrl.RunError, match="no longer finite"):
        train(settings | {"network.layer_norm": False}, tiny.Noise)


@pytest.mark.parametrize("waits", [False, True])
def test_a_cuda_capture_begins_only_after_a_warm_up_without_waits(monkeypatch, waits):
    cuda, seen = mock.MagicMock(), []
    cuda.get_sync_debug_mode.return_value = 0
    cuda.stream.return_value = contextlib.nullcontext()
    monkeypatch.setattr(torch, "cuda", cuda)

    def work():
        seen.append((cuda.set_sync_debug_mode.call_args.args[0], gc.isenabled()))
        if waits:
            raise RuntimeError("called a synchronizing CUDA operation")

    with pytest.raises(RuntimeError) if waits else contextlib.nullcontext():
        graphs.CudaGraph(torch.device("cuda")).capture(work)
    assert seen == ([("error", True)] if waits else [("error", True)] * 2 + [(0, False)])
    steps = ["synchronize", "empty_cache", "CUDAGraph().capture_begin", "CUDAGraph().capture_end"]
    assert [name for name, *_ in cuda.mock_calls if name in steps] == ([] if waits else steps)
    assert (cuda.set_sync_debug_mode.call_args.args, gc.isenabled()) == ((0,), True)
