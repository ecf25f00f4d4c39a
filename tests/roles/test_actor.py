"""What reaches the replay from real envs."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from distrl.config.values import Position
from distrl.envs.stepping.records import Outcome
from distrl.roles.actor import Actor
from distrl.roles.messages import RolloutJob
from distrl.roles.weights import LocalStore, Weights
from distrl.runtime.plan import make_plan
from distrl.watchdog import Watchdog
from tests import tiny
from tests.support import QUICK, run_inline

ACT_ONLY = {"replay.warmup": 5000, "stop.steps": 200, "actors.sync_every_steps": 8}


def play(plan, steps, index=0, restart=0, weights=None):
    """The actor, and the chunks and priorities that it sent."""
    sent = []
    actor = plan.actor.open(
        index, LocalStore(), lambda *pair: sent.append(pair), Watchdog(), restart
    )
    actor.play(RolloutJob(steps, weights or Weights(), Position(0, 0, 0, 1)), lambda: False)
    actor.finish()
    return actor, sent


@pytest.mark.parametrize("mode", list(AutoresetMode))
@pytest.mark.parametrize("ending", ["terminated", "truncated", "both"])
def test_no_transition_spans_two_episodes(tmp_path, monkeypatch, mode, ending):
    def vector(num_envs):
        makers = [lambda i=i: tiny.Counter(ending=ending, env_index=i) for i in range(num_envs)]
        return SyncVectorEnv(makers, autoreset_mode=mode)

    def single(env_index=0):
        return tiny.Counter(ending=ending, env_index=env_index)

    spec = gym.envs.registration.EnvSpec("Counter-v0", single, vector_entry_point=vector)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    monkeypatch.setattr(tiny.Counter, "metadata", {"render_modes": []})
    settings = {"env.id": spec.id, "actors.envs_total": 2, "agent.n_step": 1, "agent.gamma": 0.5}
    system = run_inline(tmp_path, ACT_ONLY | settings)
    assert system.actors[0].rows.is_native == (mode == AutoresetMode.NEXT_STEP)
    assert system.shards[0].size == system.coordinator.status().env_steps
    sample = system.shards[0].sample(3000)
    now, then = sample.frames["observation"][:, :, 0]
    assert np.array_equal(then - now, np.tile([0, 0, 1], (3000, 1)))
    last = then[:, 2] == np.where(then[:, 0] == 0, 3, 5)
    assert set(then[last, 0]) == {0, 1}
    assert np.array_equal(
        sample.fields["discount"], np.where(last & (ending != "truncated"), 0, 0.5)
    )


def test_an_env_that_edits_its_action_changes_nothing_stored():
    class Vandal(tiny.Counter):
        action_space = gym.spaces.MultiDiscrete([2, 2])

        def reward(self, action):
            given = 2 * action[0] + action[1]
            action[:] = 0
            return given

    _, sent = play(make_plan("dqn", QUICK | {"agent.epsilon": 1}, Vandal), 100)
    chunk = sent[0][0]
    assert set(chunk.action[chunk.owned]) == {0, 1, 2, 3}
    assert np.array_equal(chunk.action[chunk.owned], chunk.reward[chunk.owned])


def test_rewards_of_every_numeric_kind_are_kept_exactly():
    rewards = [0, 0.5, np.float32(0.25), np.array([0.1]), np.int8(-3), True, np.array(1e6 + 0.01)]

    class Mixed(tiny.Counter):
        def reward(self, action):
            return rewards[int(self.state[2]) - 1]

    plan = make_plan("dqn", QUICK | {"actors.envs_total": 1}, lambda: Mixed([[7]]))
    stored = np.concatenate([chunk.reward[chunk.owned] for chunk, _ in play(plan, 7)[1]])
    assert stored.tolist() == [0, 0.5, 0.25, 0.1, -3, 1, 1e6 + 0.01]


@pytest.mark.parametrize("env", [{"env.id": f"{tiny.__file__}:Noise"}, {"env.id": "CartPole-v1"}])
def test_no_two_envs_share_a_random_stream(env):
    firsts = []
    for seed in (0, 1):
        plan = make_plan(
            "dqn", QUICK | env | {"seed": seed, "actors.count": 4, "actors.envs_each": 2}
        )
        for index in range(4):
            for restart in (0, 1):
                actor = plan.actor.open(index, LocalStore(), None, Watchdog(), restart)
                actor.rows.reset()
                firsts += actor.rows.frames["observation"].ravel().tolist()
    assert len(set(firsts)) == len(firsts) >= 32 * 3


@pytest.mark.parametrize("count", [1, 2, 8])
def test_each_env_of_the_run_has_its_own_rung_of_the_ladder(tmp_path, count):
    settings = {"actors.count": count, "actors.envs_total": 8, "agent.epsilon": "ladder"}
    system = run_inline(tmp_path, ACT_ONLY | settings, tiny.Counter)
    found = np.concatenate([actor.behaviour._explore for actor in system.actors])
    assert found == pytest.approx(0.4 ** np.arange(1, 9))


def test_first_priorities_are_the_td_errors_of_the_weights_acted_on():
    settings = {"agent.n_step": 2, "agent.gamma": 0.5, "replay.priority_epsilon": 0.125}
    settings["agent.reward_scale"] = 1
    plan = make_plan("dqn", QUICK | settings, lambda: tiny.Counter(ending="truncated"))
    model = plan.agent.model()
    _, sent = play(plan, 60, weights=Weights().updated(0, model.publish(), LocalStore()))
    for chunk, priorities in sent:
        q = model.q_values({"observation": chunk.frames["observation"][:, None]})
        row, length, reward, discount = plan.agent.rule.windows(chunk)
        errors = reward + discount * q[row + length].max(1) - q[row, chunk.action[row]]
        assert discount.all()
        assert priorities == pytest.approx(abs(errors) + 0.125, abs=1e-5)


@pytest.mark.parametrize("favourite", [0, 1])
def test_actors_follow_the_learners_weights_and_buffers(tmp_path, favourite):
    def force(system):
        system.learner.model.module.network.head.bias.data[1 + favourite] = 1000

    system = run_inline(tmp_path, {"agent.epsilon": 0, "stop.steps": 400}, tiny.Noise, before=force)
    assert set(system.shards[0].sample(1000).fields["action"]) == {favourite}
    normaliser = system.actors[0].behaviour.model.module.network.encoder.inputs[0].norm
    assert normaliser.mean.tolist() == pytest.approx([127.5] * 3, abs=20)


class Staggered:
    """Single envs as rows. A step of row i takes i + 1 calls."""

    last = None

    def __init__(self, recipe, count):
        self.count, self.take_faults = count, list
        self.envs = [recipe.open(1, np.random.default_rng(0)) for _ in range(count)]

    def __getattr__(self, name):
        values = [getattr(one, name) for one in self.envs]
        if isinstance(values[0], dict):
            return {key: np.concatenate([one[key] for one in values]) for key in values[0]}
        return np.concatenate(values)

    def reset(self):
        self.ready, self.open, self.calls = None, {}, 0
        for one in self.envs:
            one.reset()

    def step(self, actions, playing):
        self.calls, self.open = self.calls + 1, dict(enumerate(actions[:, None])) | self.open
        self.ready = self.calls % np.arange(1, self.count + 1) == 0
        self.answered = self.ready
        outcomes = [
            one.step(self.open.pop(row)) if self.ready[row] else Outcome.idle(1)
            for row, one in enumerate(self.envs)
        ]
        return Outcome(*(np.concatenate([one[i] for one in outcomes]) for i in range(5)), [])


def test_rows_need_not_be_ready_at_once_and_an_open_step_goes_into_the_next_round():
    class Echo(tiny.Counter):
        def reward(self, action):
            return float(action)

    plan = make_plan("ppo", QUICK | {"actors.envs_total": 3}, lambda: Echo([[1000]]))
    agent, store, rows = plan.agent, LocalStore(), Staggered(plan.actor.recipe, 3)
    behaviour = agent.behaviour(agent.model(only_acts=True), 3, np.random.default_rng(0))
    writer = agent.data.writer(plan.actor.layout, 3, 0, 0)
    actor = Actor(plan.actor, 0, rows, behaviour, writer, store, None)
    learner, weights, steps = agent.model(), Weights(), []
    for favourite in (0, 1):
        learner.module.actor.head.bias.data[0, 0] = 50 * torch.eye(2)[favourite]
        weights = weights.updated(favourite, learner.publish(), store)
        chunk = actor.play(RolloutJob(7, weights, Position(0, 0, 0, 3, 3)), lambda: False).chunk
        own, time = chunk.owned.nonzero()[0], chunk.frames["observation"][:, 2]
        assert (time[own + 1] == time[own] + 1).all()
        assert (chunk.reward[own] == chunk.action[own]).all()
        assert chunk.columns["extras/log_prob"][own] == pytest.approx(0)
        steps.append(list(zip(time[own].tolist(), chunk.action[own].tolist(), strict=True)))
    assert steps[0] == [(0, 0), (1, 0), (2, 0), (3, 0), (0, 0), (1, 0), (0, 0)]
    # The last row's second step was chosen by the first weights.
    assert steps[1] == [(4, 1), (5, 1), (6, 1), (7, 1), (2, 1), (3, 1), (1, 0)]
