"""What holds for every agent."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Tuple

import distrl
from distrl import agents
from distrl.agents.contract import Batch
from distrl.networks.devices import Transfer
from distrl.runtime.plan import make_plan
from tests import tiny
from tests.support import QUICK, curve

SPACE = Dict(
    eye=Box(0, 255, (20, 20, 3), np.uint8),
    rest=Tuple([Discrete(3, start=4), MultiBinary(2), Box(0, 9, ())]),
)
KINDS = [(name, kind) for name, agent in agents.AGENTS.items() for kind in agent.actions]


def show(case):
    return {"eye": np.full((20, 20, 3), 100 * case, np.uint8), "rest": (4 + case, [0, 1], case)}


def env_for(kind):
    return lambda: tiny.Match(SPACE, show) if kind == "discrete" else tiny.Bowl(SPACE, show)


def settings_for(name):
    rounds = {"agent.round_steps": 50} if name == "reinforce" else {"replay.samples_per_insert": 4}
    return rounds | {"env.frame_stack": 2, "learner.lr": 5e-4, "stop.steps": 800, "actors.count": 2}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "kind"), KINDS)
def test_it_learns_from_every_kind_of_observation_and_repeats_from_a_seed(train, name, kind):
    settings = settings_for(name) | ({"replay.samples_per_insert": 12} if name == "naf" else {})
    first, second = (train(settings, env_for(kind), name) for _ in range(2))
    assert (first.path / "last.safetensors").read_bytes() == (
        second.path / "last.safetensors"
    ).read_bytes()
    idle = {"learner.lr": 0, "stop.steps": 1, "actors.count": 1, "actors.envs_total": 1}
    untrained = train(settings | idle, env_for(kind), name)
    before, after = (distrl.evaluate(run, 60, env=env_for(kind)).mean for run in (untrained, first))
    assert after > before + 0.02


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind", "more"),
    [
        ("naf", "continuous", {}),
        ("nec", "discrete", {}),
        ("reinforce", "discrete", {"agent.max_lag_rounds": 2}),
    ],
)
def test_it_trains_on_ray(train, name, kind, more):
    run = train(settings_for(name) | more | {"runtime": "ray"}, env_for(kind), name)
    assert run.summary["updates"] >= 12
    if more:
        assert 0 < max(curve(run, "actors/policy_lag")) <= 2
        assert "replay" not in {process["role"] for process in run.summary["processes"]}


@pytest.mark.parametrize(("name", "kind"), [one for one in KINDS if one[0] not in ("mfec", "nec")])
def test_its_gradient_stays_on_the_device(name, kind):
    """`meta` tensors raise when they are read, or mixed with the CPU's. Search needs the CPU."""
    plan, meta = make_plan(name, QUICK, env_for(kind)), torch.device("meta")
    model = plan.agent.model(meta)
    trainer = plan.agent.trainer(model, plan.config.learner)
    numbers = np.ones(2, np.float32)
    action = plan.env.recipe.codec.actions.random(np.random.default_rng(0), 2)
    observation = {key: frames[:2, None] for key, frames in plan.env.frames.items()}
    observation, fields = Transfer(meta).send(observation, {"action": action, "advantage": numbers})
    if plan.agent.data_spec.rounds:
        result = trainer._sums(observation, fields)
        trainer.optimizer.backward(result[0], add=True)
    else:
        result = trainer.update(
            Batch(observation, observation, fields["action"], *[fields["advantage"]] * 3), 0
        )
    assert result.device == meta


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "kind"), KINDS)
def test_it_trains_on_a_gpu(train, name, kind):
    run = train(settings_for(name) | {"learner.device": "cuda"}, env_for(kind), name)
    assert np.isfinite(distrl.evaluate(run, env=env_for(kind)).mean)
