"""A tape gives what its function gives, or is not used."""

import math
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

from distrl.agent import Position, Update
from distrl.agents import Dqn
from distrl.networks.devices import CPU
from distrl.networks.tape import accelerator
from distrl.networks.tape.accelerator import Accelerator
from distrl.replay.queued import EpisodeRows
from distrl.roles.learner import rehearsal
from distrl.runtime.plan import make_plan
from tests.agents.making import builder_of, make_batch, shake, trained_by
from tests.support import LIMITED, QUICK, ROOT

EXAMPLES = ROOT / "docs" / "examples"
POLE, PENDULUM = {"env.id": "CartPole-v1"}, {"env.id": "Pendulum-v1"}
WIDE = {"network.hidden": [128, 96], "learner.batch_size": 64}
FALLING = {"start": 1e-2, "end": 1e-3, "steps": 10}
PICTURES = {"env.id": "PongNoFrameskip-v4", "learner.batch_size": 4}
AGENTS = [
    ("dqn", POLE | {"learner.lr": FALLING}),
    ("dqn", POLE | WIDE | {"agent.loss": "squared", "network.layer_norm": False}),
    ("dqn", POLE | WIDE | {"learner.precision": "bf16", "agent.head_hidden": 8}),
    ("dqn", {"env.id": "Taxi-v4", "learner.optimizer": "rmsprop"}),
    ("bench-cnn", PICTURES | {"learner.precision": "fp32"}),
    ("iqn", POLE | {"agent.noisy": True}),
    ("r2d2", POLE),
    ("naf", PENDULUM | WIDE),
    ("sac", PENDULUM | WIDE | {"agent.actor_every_updates": 2, "agent.pessimism": 0.5}),
    ("sac", PENDULUM | {"network.hidden": []}),
    ("xqc", PENDULUM | WIDE),
    ("ppo", POLE | WIDE | {"agent.clip": FALLING}),
    ("ppo", PENDULUM),
    ("ppo-lagrangian", POLE | LIMITED | {"agent.recurrent": True, "agent.sequence_steps": 4}),
    (f"{EXAMPLES}/td3.py:Td3", PENDULUM),
    (f"{EXAMPLES}/log_cosh_dqn.py:LogCoshDqn", POLE),
]


@pytest.fixture(autouse=True)
def recorded_soon(monkeypatch):
    monkeypatch.setattr(accelerator, "EAGER_CALLS", 1)


def plan_of(preset, settings):
    if settings["env.id"] == PICTURES["env.id"]:
        pytest.importorskip("ale_py")
    return make_plan(preset, QUICK | {"learner.optimizer_epsilon": 0.1} | settings)


def jittered(batch):
    """Other numbers of the same kinds, so that a tape that froze one would show."""

    def changed(one):
        one = one[torch.randperm(len(one))]
        return one * (0.5 + torch.rand_like(one) / 2) if one.is_floating_point() else one

    return tree_map_only(torch.Tensor, changed, batch)


@pytest.mark.parametrize(("preset", "settings"), AGENTS)
def test_updates_equal_those_of_plain_autograd(preset, settings):
    plan, outcomes = plan_of(preset, settings), []
    agent, precision = plan.agent, settings.get("learner.precision", "fp32")
    for is_plain in (True, False):
        model, trainer = trained_by(agent, is_plain, precision=precision)
        shake(model.module, 0.02)
        chunk = rehearsal.played(agent, rehearsal.behaviour_of(agent, model), plan.env.frames)
        if agent.items is None:
            batch = next(trainer.batches(EpisodeRows([chunk], agent.rule, 1), 0))
        else:
            batch = rehearsal.batch_from(chunk, agent, CPU)
        errors = []
        for clock in range(12):
            given = batch if preset == "r2d2" and clock % 2 else jittered(batch)
            if preset != "r2d2":
                trainer.observe(given.observation)
            errors.append(trainer.update(given, clock))
        outcomes.append(
            tree_leaves([errors, trainer.metrics(), model.state_dict(), trainer.state_dict()])
        )
    assert [one.why_eager for one in trainer.work if not one.replays] == []
    tolerance = 2e-2 if precision == "bf16" else 2e-4
    torch.testing.assert_close(*outcomes, atol=tolerance, rtol=5 * tolerance)


@pytest.mark.parametrize(("preset", "settings"), AGENTS)
def test_acting_equals_the_policys_own_code_as_weights_and_exploration_change(
    preset, settings, monkeypatch
):
    plan, outcomes = plan_of(preset, settings), []
    agent = plan.agent
    for eager_calls in (1000, 1):
        monkeypatch.setattr(accelerator, "EAGER_CALLS", eager_calls)
        (model, _), decisions = trained_by(agent), []
        behaviour = rehearsal.behaviour_of(agent, acting := agent.model(only_acts=True))
        for step in range(10):
            shake(model.module, 0.01)
            acting.receive({"weights": model.publish()["weights"]})
            behaviour.follow(Position(step * 3000, 0, 0, rehearsal.ENVS, rehearsal.ENVS))
            decisions.append(rehearsal.acted(agent, behaviour, plan.env.frames, step))
        outcomes.append(decisions)
    assert (behaviour._decide.why_eager, behaviour._decide.replays) == (None, True)
    torch.testing.assert_close(*outcomes, atol=1e-4, rtol=1e-3)


FUNCTIONS = {
    "relu": lambda x, y: x.relu() * y,
    "in place": lambda x, y: (x * 2).add_(y, alpha=3).clamp_(max=1).relu_().tanh(),
    "clamp": lambda x, y: x.clamp(-0.5, 0.5).maximum(y) + x.clamp(min=0).square(),
    "huber": lambda x, y: functional.huber_loss(x, y, "none", 0.5) + functional.huber_loss(y, x),
    "squared": lambda x, y: functional.mse_loss(x, y) + functional.mse_loss(y, x, reduction="sum"),
    "sums": lambda x, y: x.sum(0) + y.mean(0) * x.mean() + x.mean(1, keepdim=True),
    "extremes": lambda x, y: x.amin(0) + y.amax(1, keepdim=True) + x.max(1, keepdim=True)[0],
    "softmax": lambda x, y: (9 * x).log_softmax(1).gather(1, y.argmax(1, keepdim=True)),
    "norm": lambda x, y: functional.layer_norm(x, x.shape[1:], y[0], y[1]) * y,
    "views": lambda x, y: torch.cat([x[:, 1:], y.T[:1].T], 1)[::2] * x[0],
    "where": lambda x, y: x.where(y > 0, 2 - y).masked_fill(x < -1, 3) / (1 + y.abs()),
    "products": lambda x, y: y[0].addmm(x, y.T @ x) / len(x),
    "repeated": lambda x, y: (x + y).mul_(2) + (x + y) + (x + y).exp(),
    "random": lambda x, y: functional.dropout(x) + torch.randn_like(y) * torch.randn_like(y),
    "constant": lambda x, y: torch.tensor([1.0]).add_(x.sum().detach()) * y,
}


@pytest.mark.parametrize("shape", [(5, 3), (200, 2), (70, 64)])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_results_and_gradients_are_torchs_also_where_they_are_not_finite(name, shape):
    weights = nn.ParameterList(torch.ones(shape) for _ in range(2))

    def function(given):
        result = FUNCTIONS[name](given[0] * weights[0], given[1] * weights[1])
        return result.detach(), torch.autograd.grad(result.sum(), [*weights], allow_unused=True)

    taped = Accelerator(weights).taped(function)
    for seed in range(7):
        torch.manual_seed(seed)
        given = torch.randn(shape), torch.randn(shape)
        given[0][2, 1] = {5: math.nan, 6: 0}.get(seed, 1)
        found = []
        for way in (function, taped):
            torch.manual_seed(seed)
            found.append(way(given)[: 1 if seed == 5 else 2])
        torch.testing.assert_close(*found, atol=2e-3, rtol=1e-4, equal_nan=True)
    assert (taped.why_eager, taped.replays) == (None, True)


def test_an_index_outside_a_table_is_still_an_error():
    taped = Accelerator().taped(lambda given: given[0].gather(1, given[1]))
    for _ in range(4):
        taped((torch.eye(2), torch.zeros(2, 1, dtype=torch.int64)))
    for index in (-1, 2):
        with pytest.raises(ValueError, match="invalid entry"):
            taped((torch.eye(2), torch.tensor([[index], [0]])))


COUNTS = {"calls": 0}


def count_globally(module, x):
    COUNTS["calls"] += 1
    return x * COUNTS["calls"]


def count_in_attribute(module, x):
    module.calls += 1
    return x * module.calls


def rebind_buffer(module, x):
    module.total = module.total + x
    return module.total


def collect(module, x):
    module.seen.append(x.clone())
    return sum(module.seen)


IMPURE = [
    count_globally,
    count_in_attribute,
    rebind_buffer,
    collect,
    lambda _, x: x * random.random(),
    lambda _, x: x * np.random.rand(),
    lambda _, x: x if x.sum() > 0 else -x,
    lambda _, x: x * x.tolist()[0],
    lambda _, x: torch.from_numpy(x.numpy() + 1),
    lambda _, x: x[x > 0].sum(),
    lambda _, x: x.add_(1),
]


@pytest.mark.parametrize("function", IMPURE)
def test_a_function_that_python_has_a_hand_in_runs_as_it_is(function):
    outcomes = []
    for is_taped in (False, True):
        random.seed(0), np.random.seed(0), torch.manual_seed(0), COUNTS.update(calls=0)
        (module := nn.Module()).register_buffer("total", torch.zeros(3))
        module.calls, module.seen = 0, []

        def way(x, module=module):
            return function(module, x)

        way = Accelerator(module).taped(way) if is_taped else way
        outcomes.append([way(torch.randn(3)).clone() for _ in range(30)])
    assert (way.replays, bool(way.why_eager)) == (False, True)
    torch.testing.assert_close(*outcomes)


def test_an_update_that_reads_the_clock_sees_it_move():
    class Clocked(Dqn):
        def make_learner(self, policy):
            learner = super().make_learner(policy)
            learner.update = lambda _, progress: Update(metrics={"at": progress.env_steps})
            return learner

    trainer = trained_by(builder_of(Clocked))[1]
    for clock in range(10):
        trainer.update(make_batch(), clock)
    assert trainer.metrics() == {"at": 9}


def test_periodic_work_that_changes_an_attribute_drops_the_tape_of_the_update():
    class Doubling(Dqn):
        weight = 1.0

        def loss(self, error):
            return 0 * error + self.weight

        def make_learner(self, policy):
            (learner := super().make_learner(policy)).every(6, self.double)
            return learner

        def double(self, batch, progress):
            self.weight *= 2

    trainer, losses = trained_by(builder_of(Doubling))[1], []
    for update in range(24):
        trainer.update(make_batch()._replace(importance=torch.ones(8)), 0)
        losses.append(trainer.metrics()["loss"])
        assert trainer.work[0].replays or update != 4
    assert losses == [2 ** (update // 6) for update in range(24)]


def test_another_shape_runs_eagerly_and_a_loaded_state_is_seen():
    builder, batch = builder_of(Dqn, learner={"lr": 0.05}), make_batch()
    (model, first), (other, second) = (trained_by(builder, seed=seed) for seed in (0, 1))
    for _ in range(5):
        first.update(batch, 0), second.update(batch, 0)
    assert len(first.update(tree_map_only(torch.Tensor, lambda one: one[:3], batch), 0)) == 3
    other.load_state_dict(model.state_dict())
    second.load_state_dict(first.state_dict())
    assert first.work[0].replays
    torch.testing.assert_close(first.update(batch, 0), second.update(batch, 0))
