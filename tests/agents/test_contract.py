"""What holds for every agent."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Tuple

import distrl
from distrl import registry
from tests import tiny
from tests.support import LIMITED, curve, logs_of

SPACE = Dict(
    eye=Box(0, 255, (20, 20, 3), np.uint8),
    rest=Tuple([Discrete(3, start=4), MultiBinary(2), Box(0, 9, ())]),
)
KINDS = [(name, kind) for name, agent in registry.BUILT_IN.items() for kind in agent.actions]
FROM_LOGS = [one for one in KINDS if one[0] in registry.OFFLINE]
KINDS = [one for one in KINDS if one[1] != "factored" and one not in FROM_LOGS]


def show(case):
    return {"eye": np.full((20, 20, 3), 100 * case, np.uint8), "rest": (4 + case, [0, 1], case)}


class LevelBowl(tiny.Bowl):
    """Its best score is 1 in each case. The best action that ignores the case gives 0.88."""

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward - 1 - self.case, *rest


def env_for(kind):
    return lambda: tiny.Match(SPACE, show) if kind == "discrete" else LevelBowl(SPACE, show)


def settings_for(name):
    own = {"reinforce": {"agent.round_steps": 50}, "ppo": {"agent.rollout_steps": 16}}
    own["ppo-lagrangian"] = own["ppo"] | LIMITED
    own["r2d2"] = {"agent.sequence_steps": 4, "agent.burn_in_steps": 1, "learner.batch_size": 8}
    rounds = own.get(name, {"replay.samples_per_insert": 4})
    return rounds | {"env.frame_stack": 2, "learner.lr": 5e-4, "stop.steps": 800, "actors.count": 2}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "kind"), KINDS)
def test_it_reaches_the_best_score_from_every_kind_of_observation(train, device, name, kind):
    settings = settings_for(name) | {"learner.device": device, "learner.cuda_graph": False}
    if kind == "continuous":
        settings |= {"stop.steps": 3000, "learner.lr": {"start": 2e-3, "end": 0, "steps": 3000}}
        settings |= {"agent.reward_scale": 1, "network.convolutions": [[4, 5, 5]]}
    if name == "xqc":  # A narrow critic needs more updates to gather its mass on a few atoms.
        settings |= {"learner.lr": {"start": 1e-2, "end": 0, "steps": 3000}}
        settings |= {"replay.samples_per_insert": 16, "network.hidden": [64]}
    if name in ("reinforce", "ppo", "ppo-lagrangian") and kind == "continuous":
        settings |= {"agent.initial_std": 0.2}
    returns = distrl.evaluate(train(settings, env_for(kind), name), 30, env=env_for(kind)).returns
    assert min(returns) > 0.97


@pytest.mark.parametrize(("name", "kind"), KINDS)
def test_it_repeats_from_a_seed(train, name, kind):
    settings = settings_for(name) | {"stop.steps": 250, "network.convolutions": [[4, 5, 5]]}
    first, again, other = (train(settings | {"seed": i}, env_for(kind), name) for i in (1, 1, 2))
    policies = [(run.path / "last.safetensors").read_bytes() for run in (first, again, other)]
    assert policies[0] == policies[1] != policies[2]


@pytest.mark.parametrize("kind", ["discrete", "continuous"])
def test_iql_learns_from_every_kind_of_observation_and_repeats_from_a_seed(train, kind):
    settings = logs_of(env := env_for(kind), kind) | {"stop.updates": 400}
    settings |= {"network.convolutions": [[4, 5, 5]]}
    first, again = (train(settings, env, "iql") for _ in range(2))
    assert distrl.evaluate(first, 30, env=env).mean > 0.92
    assert len({(run.path / "last.safetensors").read_bytes() for run in (first, again)}) == 1


@pytest.mark.slow
def test_rounds_of_episodes_train_on_ray_within_their_lag(train):
    settings = settings_for("reinforce") | {"agent.max_lag_rounds": 2, "runtime": "ray"}
    run = train(settings, env_for("discrete"), "reinforce")
    assert run.summary["updates"] >= 12
    assert 0 < max(curve(run, "actors/policy_lag")) <= 2
    assert "replay" not in {process["role"] for process in run.summary["processes"]}
