"""Whole runs on a stand-in for a GPU, and faults that are planted in it."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import distrl
from distrl.agent import value_at
from distrl.agents import Dqn
from distrl.agents.dqn import QLearner, QPolicy
from distrl.errors import InputError
from distrl.roles.learner import loader
from distrl.roles.learner.cache import DeviceCache
from distrl.roles.learner.comparison import disagreement
from distrl.runtime.plan import make_plan
from tests import stand_in, tiny
from tests.agents.test_contract import FROM_LOGS, KINDS, env_for
from tests.support import LIMITED, QUICK, ROOT, logs_of

pytestmark = pytest.mark.filterwarnings("ignore:.*copying from a non-meta parameter")

EXAMPLES = ROOT / "docs/examples"
ON_GPU = {"learner.device": "cuda", "stop.steps": 80, "learner.batch_size": 16}
ON_GPU |= {"replay.samples_per_insert": 4, "learner.lr": {"start": 1e-3, "end": 0, "steps": 200}}
ON_GPU |= {"replay.warmup": 16, "actors.sync_every_steps": 48}
AUTO = ON_GPU | {"learner.device": "auto"}
SHORT = {
    "ppo-lagrangian": LIMITED
    | {"agent.rollout_steps": 8, "agent.recurrent": True, "agent.sequence_steps": 4},
    "reinforce": {"agent.round_steps": 30},
    "ppo": {"agent.rollout_steps": 8, "agent.epochs": 1},
    "r2d2": {"agent.sequence_steps": 2, "agent.burn_in_steps": 1, "learner.batch_size": 8},
    "iqn": {"agent.noisy": True},
    "naf": {"agent.noise": "ou"},
}


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(distrl.networks.devices, "LARGE_UPDATE", 0)
    monkeypatch.setattr(distrl.networks.devices, "has_bf16", lambda _: False)
    with stand_in.as_the_gpu(monkeypatch) as device:
        yield device


def policy_of(run):
    return (run.path / "last.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *KINDS,
        (f"{EXAMPLES}/td3.py:Td3", "continuous"),
        (f"{EXAMPLES}/log_cosh_dqn.py:LogCoshDqn", "discrete"),
    ],
    ids=lambda one: one.rpartition(":")[2],
)
def test_every_agent_acts_updates_publishes_saves_and_resumes(gpu, train, capsys, name, kind):
    settings = ON_GPU | SHORT.get(name, {}) | {"actors.device": "cuda", "env.frame_stack": 2}
    settings |= {"eval.every_steps": 1000, "eval.episodes": 2, "network.hidden": [8]}
    run = train(settings, env := env_for(kind), name)
    before, first = run.summary, policy_of(run)
    distrl.resume(run, {"stop.steps": before["env_steps"] + 32}, env=env, progress=False)
    assert run.summary["updates"] > before["updates"] > 0
    assert policy_of(run) != first or name == "mfec"  # It has seen all that there is.
    assert run.summary["score"] is not None
    agent = make_plan(name, QUICK | settings, env).agent
    assert run.summary["device"] == {
        "name": "cpu" if name == "mfec" else "meta",
        "precision": "fp32",
        "cache": agent.items is not None,
        "graph": agent.why_eager is None,
    }
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize(("name", "kind"), FROM_LOGS)
def test_a_run_on_logs_has_the_cache_and_the_graph(gpu, train, capsys, name, kind):
    settings = ON_GPU | logs_of(env := env_for(kind), kind, 80) | {"stop.updates": 20}
    run = train(settings | {"eval.episodes": 2, "network.hidden": [8]}, env, name)
    distrl.resume(run, {"stop.updates": 40}, env=env, progress=False)
    assert run.summary["updates"] == 40
    assert run.summary["device"] == {
        "name": "meta",
        "precision": "fp32",
        "cache": True,
        "graph": True,
    }
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize(("name", "kind"), [one for one in KINDS if one[0] != "mfec"])
def test_another_order_of_rounding_is_no_disagreement(gpu, name, kind):
    rng = np.random.default_rng(0)
    gpu.spoil = lambda _, y: y * torch.from_numpy(np.float32(1 + 2e-6 * rng.normal(size=y.shape)))
    learner = make_plan(name, QUICK | SHORT.get(name, {}), env_for(kind)).learner
    assert disagreement(learner.agent, learner.frames, stand_in.META) is None


def with_learner(learner):
    class Planted(Dqn):
        capturable = True

        def make_learner(self, policy):
            return learner(self, policy)

    return Planted


class FrozenRate(QLearner):
    def update(self, batch, progress):
        self.optimizer.lr = value_at(self.optimizer.schedule, progress.env_steps)
        return super().update(batch, progress)


class CpuOperand(QLearner):
    def update(self, batch, progress):
        weights = torch.ones(len(batch.reward))
        return super().update(batch._replace(reward=batch.reward * weights), progress)


def test_a_frozen_rate_costs_the_graph_and_not_the_result(gpu, train, capsys):
    agent = with_learner(FrozenRate)
    fallen = train(AUTO, tiny.Noise, agent=agent)
    assert "eagerly, since a replay of the graph and an eager" in capsys.readouterr().err
    eager = train(AUTO | {"learner.cuda_graph": False}, tiny.Noise, agent=agent)
    assert policy_of(fallen) == policy_of(eager)


def test_an_operand_on_the_cpu_costs_the_device_and_not_the_result(gpu, train, capsys):
    agent = with_learner(CpuOperand)
    fallen = train(AUTO, tiny.Noise, agent=agent)
    assert "a GPU, but the agent fails on it, though not on the CPU" in capsys.readouterr().err
    on_cpu = train(AUTO | {"learner.device": "cpu"}, tiny.Noise, agent=agent)
    assert policy_of(fallen) == policy_of(on_cpu)
    with pytest.raises(InputError, match=r"device is cuda, but the agent fails.*same device"):
        train(ON_GPU, tiny.Noise, agent=agent)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda x: x + torch.ones(()),
        lambda x: x[torch.arange(2)],
        lambda x: x[x > 0],
        lambda x: x.sum().item(),
        lambda x: x + torch.ones(2).to(x.device),
        lambda x: x.uniform_(generator=torch.Generator()),
    ],
)
def test_the_stand_in_refuses_what_meta_alone_lets_through(gpu, spoil):
    values = torch.ones(2, device="meta")
    gpu.may_wait = False
    with pytest.raises(RuntimeError, match=r"CPU|waits"):
        spoil(values)


@pytest.mark.parametrize(
    ("wrong", "what"),
    [(stand_in.aten.addmm, "the policy's"), (stand_in.aten.mm, "the gradient of")],
)
def test_a_device_that_computes_wrongly_is_passed_over(gpu, train, capsys, wrong, what):
    gpu.spoil = lambda kind, result: 1.2 * result if kind is wrong else result
    assert train(AUTO, tiny.Noise).summary["device"]["name"] == "cpu"
    assert f"there is a GPU, but {what}" in capsys.readouterr().err


def stale_frames(monkeypatch, is_stale):
    write, cleared = DeviceCache._write, set()

    def skipping(cache, ring, rows, frames):
        if (cache, ring.shape) not in cleared:  # Or a skipped row would hold what the memory did.
            cleared.add((cache, ring.zero_().shape))
        if not is_stale(rows, len(ring)):
            write(cache, ring, rows, frames)

    monkeypatch.setattr(DeviceCache, "_write", skipping)


def test_a_stale_frame_costs_the_cache_and_is_never_learned(gpu, train, capsys, monkeypatch):
    stale_frames(monkeypatch, lambda rows, _: rows.start == 0)
    seen = []

    class Watching(QLearner):
        def update(self, batch, progress):
            gpu.may_wait = True
            seen.append(batch.observation["observation"].cpu())
            return super().update(batch, progress)

    def env():
        return tiny.Constant()

    settings = AUTO | {"learner.cuda_graph": False}
    run = train(settings, env, agent=with_learner(Watching))
    assert (run.summary["device"]["cache"], run.summary["updates"] > 0) == (False, True)
    assert "cached batches differ from streamed ones" in capsys.readouterr().err
    assert torch.cat(seen).unique().tolist() == [1]
    with pytest.raises(InputError, match="device_cache is true, but cached batches differ"):
        train(settings | {"learner.device_cache": True}, env)


def test_frames_that_go_stale_after_a_lap_are_found_too(train, monkeypatch):
    stale_frames(monkeypatch, lambda rows, size: rows.start > size)
    monkeypatch.setattr(loader, "CALLS_BETWEEN_COMPARISONS", 4)
    with pytest.raises(InputError, match="cached batches differ"):
        train({"learner.device_cache": True, "replay.capacity": 100}, tiny.Noise)


def test_a_users_modules_are_made_on_the_cpu_and_their_plain_tensors_follow(gpu, train):
    made = []

    class Scaled(QPolicy):
        def __init__(self, agent):
            super().__init__(agent)
            self.scales = [torch.from_numpy(torch.full([2], 2.0).numpy())]
            made.append(self.network.head.weight.detach().numpy().copy())

        def q(self, observation):
            return super().q(observation) * self.scales[0]

    class Learning(QLearner):
        def __init__(self, agent, policy):
            super().__init__(agent, policy)
            self.weight, self.other = torch.tensor(np.ones(1, np.float32)), nn.Linear(1, 1)
            self.slow = torch.optim.SGD(self.other.parameters(), lr=0.1)
            assert self.other.weight.is_cpu

        def update(self, batch, progress):
            self.other(self.weight).sum().backward()
            self.slow.step()
            return super().update(batch, progress)

    class Own(Dqn):
        def make_policy(self):
            return Scaled(self)

        def make_learner(self, policy):
            return Learning(self, policy)

    assert train(ON_GPU, tiny.Noise, agent=Own).summary["device"]["name"] == "meta"


def test_dropout_in_a_users_encoder_gets_the_same_noise_on_both_sides(gpu):
    Path("own.py").write_text("import torch\nmake = lambda space: torch.nn.Dropout(0.5)")
    learner = make_plan("dqn", QUICK | {"network.encoder": "own.py:make"}, tiny.Noise).learner
    assert disagreement(learner.agent, learner.frames, stand_in.META) is None


def test_training_leaves_the_callers_generators_as_they_were(gpu, train):
    before = [one.get_state() for one in (gpu.generator.manual_seed(5), torch.default_generator)]
    train(ON_GPU | {"actors.device": "cuda"}, tiny.Bowl, "sac")
    assert before[0].equal(gpu.generator.get_state())
    assert before[1].equal(torch.get_rng_state())


def test_a_round_of_images_crosses_to_the_device_once(gpu, train):
    received = []
    for epochs in (1, 4):
        gpu.received_bytes = 0
        settings = ON_GPU | {"agent.rollout_steps": 16, "agent.epochs": epochs, "stop.steps": 64}
        train(settings | {"network.convolutions": [[1, 9, 9]]}, tiny.Catch, "ppo")
        received.append(gpu.received_bytes)
    assert 0 < received[1] - received[0] < 64 * 36 * 36
