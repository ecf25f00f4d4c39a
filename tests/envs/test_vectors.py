"""A user's own vector env gives the same transitions as its single envs do."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import distrl
from distrl.envs.vectors import info_of
from distrl.errors import InputError
from distrl.runtime.checking import check
from distrl.runtime.plan import make_plan
from docs.examples.goals import BitFlipping
from tests import tiny
from tests.networks.test_heads import Dials
from tests.support import QUICK, ROOT, curve, run_inline

CORRIDORS = f"{ROOT}/docs/examples/numpy_vector_env.py:Corridors"


class Steps(tiny.Counter):
    """Its first env terminates, and the others truncate."""

    def __init__(self, index):
        super().__init__(((1, 3), (5,), (2, 1)), "truncated" if index else "terminated", index)

    def observe(self):
        return self.state.copy()

    def step(self, action):
        return *super().step(action)[:4], {"cost": 2, "step": self.state[2].item()}


def vector_of(make, mode):
    return lambda num_envs: SyncVectorEnv(
        [lambda index=index: make(index) for index in range(num_envs)], autoreset_mode=mode
    )


@pytest.mark.parametrize("mode", AutoresetMode)
def test_every_step_is_stored_once_with_its_true_stack_and_successor(tmp_path, mode):
    settings = {"actors.envs_total": 3, "env.frame_stack": 2, "agent.n_step": 2, "agent.gamma": 0.5}
    settings |= {"actors.sync_every_steps": 7, "stop.steps": 150, "replay.alpha": 0}
    system = run_inline(tmp_path, settings, vector_of(Steps, mode))
    assert system.actors[0].rows.is_native
    sample, steps = system.shards[0].sample(20_000), system.coordinator.status().env_steps
    now, then = sample.frames["observation"]
    assert len(np.unique(now, axis=0)) == system.shards[0].size == steps
    env, episode, step = now[:, 1].T
    length = np.array([(1, 3), (5, 5), (2, 1)])[env.astype(int), episode.astype(int) % 2]
    window = np.minimum(2, length - step)
    assert (now[:, 0] == np.stack([env, episode, np.maximum(step - 1, 0)], axis=1)).all()
    assert (then[:, 0, :2] == now[:, 0, :2]).all()
    # The run's end cuts the windows of each env's last step.
    whole = (then[:, 1] == np.stack([env, episode, step + window], axis=1)).all(axis=1)
    assert len(np.unique(now[~whole], axis=0)) <= 3
    discount = 0.5**window * ((env > 0) | (step + window < length))
    assert (sample.fields["discount"] == discount)[whole].all()
    assert (sample.fields["reward"] == 2 - 2 * 0.5**window)[whole].all()


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("preset", ["dqn", "ppo", "reinforce"])
def test_episodes_keep_their_own_info(train, mode, preset):
    settings = {"env.summed_info": ["cost"], "stop.steps": 300, "eval.every_steps": 200}
    run = train(settings, vector_of(Steps, mode), preset)
    for side in ("train", "eval"):
        lengths = curve(run, f"{side}/length")
        assert curve(run, f"{side}/step") == curve(run, f"{side}/score") == lengths != []
        assert curve(run, f"{side}/cost") == pytest.approx([2 * one for one in lengths])


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("source", ["observation", "info", "method"])
def test_masks_are_obeyed(train, mode, source):
    env = vector_of(lambda _: tiny.Masked(source), mode)
    assert make_plan("dqn", QUICK, env).env.recipe.codec.mask_source == source
    run = train({"stop.steps": 600}, env)
    assert (run.summary["restarts"], distrl.evaluate(run, 2, env=env).mean) == (0, 3)


class Doors(tiny.Masked):
    """Each env allows one action of its own, which moves on at every step. Env 1 ends early."""

    def __init__(self, source, index):
        super().__init__(source)
        self.index = index

    def step(self, action):
        seen, reward, ended, _, info = super().step(action)
        return seen, reward, ended or self.index == 1, False, info

    def observe(self):
        seen, info = super().observe()
        self.mask[:] = np.arange(4) == (self.index + self.steps) % 4
        return seen, info


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("source", ["observation", "info", "method"])
def test_a_vector_env_of_a_fixed_size_is_probed_and_evaluated_within_all_masks(train, mode, source):
    def env():
        return vector_of(lambda index: Doors(source, index), mode)(3)

    run = train({"stop.steps": 120}, env)
    assert (run.summary["restarts"], distrl.evaluate(run, 2, env=env).mean) == (0, 1)


def test_info_may_hold_lists_of_unequal_lengths():
    info = {"queue": [[1, 2], [3]], "load": np.array([4, 5])}
    assert info_of(info, 1) == {
        "queue": [3],
        "load": 5,
    }


def test_nested_actions_and_their_masks_reach_each_env(train):
    env = vector_of(lambda _: Dials(), AutoresetMode.SAME_STEP)
    assert train({"stop.steps": 200}, env, "ppo").summary["restarts"] == 0


def test_one_of_a_fixed_size_decides_an_actors_envs():
    def env():
        return gym.make_vec("CartPole-v1", 5, "sync")

    assert make_plan("dqn", QUICK, env).actor.envs == 5
    with pytest.raises(InputError, match="the vector env has 5 envs"):
        make_plan("dqn", QUICK | {"actors.envs_each": 2}, env)
    with pytest.raises(InputError, match="NormalizeObservation"):
        make_plan("dqn", QUICK, lambda: gym.wrappers.vector.NormalizeObservation(env()))


@pytest.mark.parametrize("env", ["CartPole-v1", CORRIDORS])
def test_check_says_when_a_setting_costs_the_vector_forms_speed(env):
    fast, slow = (
        check("dqn", {"env.id": env, "env.wrappers": wrappers})
        for wrappers in ([], ["RecordEpisodeStatistics"])
    )
    assert (fast["env"]["native_vector"], fast["notes"]) == (True, [])
    assert not slow["env"]["native_vector"]
    assert "env.wrappers apply to single envs" in slow["notes"][0]


def test_info_is_read_before_a_reset_overwrites_it(train):
    class Overwriting(SyncVectorEnv):
        def step(self, actions):
            *outcome, self.info = super().step(actions)
            return *outcome, self.info

        def reset(self, **options):
            getattr(self, "info", {}).get("cost", np.zeros(1)).fill(0)
            return super().reset(**options)

    def env(num_envs):
        return Overwriting([lambda: Steps(1)] * num_envs, autoreset_mode=AutoresetMode.DISABLED)

    assert set(curve(train({"stop.steps": 100}, env), "train/cost")) == {2}


def test_hindsight_finds_the_goals_of_its_envs(train):
    env = vector_of(lambda _: BitFlipping(3), AutoresetMode.SAME_STEP)
    assert train({"replay.hindsight": 2, "stop.steps": 200}, env).summary["replay_size"] > 550
