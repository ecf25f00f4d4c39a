import gymnasium as gym
import numpy as np
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces

import distrl
from distrl.errors import InputError
from distrl.runtime.checking import check
from distrl.runtime.plan import make_plan
from distrl.storage.transitions.export import export_replay
from docs.examples.goals import BitFlipping
from tests import tiny
from tests.support import QUICK, ROOT, run_inline

GOALS = ROOT / "docs" / "examples" / "goals.py"


class Line(gym.Env):
    """Walks 0, 1, 2, … for `length` steps, in one array that it overwrites."""

    action_space = spaces.Discrete(2)
    observation_space = spaces.Dict(
        achieved_goal=spaces.Box(0, 99, (1,), np.float64), desired_goal=spaces.Box(0, 99, (1,))
    )

    def __init__(self, length=3, goal=9, ends_at_goal=False, crashes=False):
        self.length, self.ends_at_goal, self.crashes = length, ends_at_goal, crashes
        self.seen = {"achieved_goal": np.zeros(1), "desired_goal": np.float32([goal])}

    def reset(self, *, seed=None, options=None):
        self.seen["achieved_goal"][:] = 0
        return self.seen, {}

    def step(self, action):
        self.seen["achieved_goal"] += 1
        reward = self.compute_reward(*self.seen.values(), {})
        is_last, has_won = self.seen["achieved_goal"][0] == self.length, reward == 0
        crashed, ends = self.crashes and is_last, self.ends_at_goal and has_won
        return self.seen, reward - 5 * crashed, crashed or ends, is_last, {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -float(achieved_goal[0] != desired_goal[0])


class Endless(Line):
    def compute_terminated(self, achieved_goal, desired_goal, info):
        return False


def replayed(folder, env, **settings):
    """Each distinct transition: its places, its goal, its reward, its discount, its next place."""
    given = {"replay.hindsight": 4, "agent.n_step": 1, "agent.gamma": 0.5, "stop.steps": 400}
    given |= {"actors.envs_total": 1, "actors.sync_every_steps": 2, "replay.warmup": 5000}
    system = run_inline(folder, given | {k.replace("__", "."): v for k, v in settings.items()}, env)
    sample = system.shards[0].sample(20_000)
    places, goals = (sample.frames[key][..., 0] for key in ("achieved_goal", "desired_goal"))
    assert (goals == goals[0, :, :1]).all()
    columns = (
        places[0],
        goals[0, :, 0],
        sample.fields["reward"],
        sample.fields["discount"],
        places[1, :, -1],
    )
    return {
        (tuple(seen), *rest) for seen, *rest in zip(*(one.tolist() for one in columns), strict=True)
    }


def test_a_copy_aims_at_a_later_goal_of_its_episode_across_chunks(tmp_path):
    found = replayed(tmp_path, Endless)
    assert {one[1:3] for one in found if one[0] == (1,)} == {(2, 0), (3, -1), (9, -1)}
    assert {one[1:3] for one in found if one[0] == (2,)} == {(3, 0), (9, -1)}
    assert {one[3] for one in found} == {0.5}


def test_returns_and_ends_are_those_of_the_new_goal_in_every_frame_of_a_stack(tmp_path):
    found = replayed(tmp_path, lambda: Line(4), agent__n_step=3, env__frame_stack=2)
    assert {one[1:] for one in found if one[0] == (0, 0) and one[1] != 9} == {
        (1, 0, 0, 1),
        (2, -1, 0, 2),
        (3, -1.5, 0, 3),
        (4, -1.75, 0.125, 3),
    }
    assert {one[1:] for one in found if one[0] == (1, 2) and one[1] != 9} == {
        (3, 0, 0, 3),
        (4, -1, 0, 4),
    }


def test_an_env_that_goes_on_at_its_goal_has_copies_that_do(tmp_path):
    assert {one[3] for one in replayed(tmp_path, lambda: Line(goal=2))} == {0.5}


def test_the_end_at_the_real_goal_is_not_copied(tmp_path):
    found = replayed(tmp_path, lambda: Line(goal=3, ends_at_goal=True), agent__n_step=3)
    assert {one[1:4] for one in found if one[0] == (2,)} == {(3, 0, 0)}


def test_a_crash_costs_and_ends_whatever_the_goal(tmp_path):
    class Crashing(Endless):
        def __init__(self):
            super().__init__(crashes=True)

    found = replayed(tmp_path, Crashing, agent__n_step=2)
    assert {one[1:4] for one in found if one[0] == (1,)} == {(2, -3, 0), (3, -3.5, 0), (9, -4, 0)}


@pytest.mark.parametrize("storage", ["memory", "disk"])
def test_copies_fill_the_replay_but_are_no_steps_and_are_not_exported(train, tmp_path, storage):
    settings = {"replay.hindsight": 3, "stop.steps": 600, "actors.envs_total": 1}
    run = train(settings | {"replay.storage": storage, "replay.shards": 2}, Line)
    assert (run.summary["env_steps"], run.summary["replay_size"]) == (600, 2400)
    assert run.summary["updates"] == (600 - 64) * 8 // 32
    assert export_replay(run.path, tmp_path / "steps.parquet", print) == 600
    assert pq.read_table(tmp_path / "steps.parquet").num_rows == 600
    resumed = distrl.resume(run.path, {"stop.steps": 900}, env=Line, progress=False)
    assert resumed.summary["replay_size"] == 3600


@pytest.mark.parametrize(
    ("preset", "env", "message"),
    [
        ("dqn", tiny.Counter, "needs a goal env, and its observation is not a Dict"),
        ("reinforce", Line, "reinforce does not. Set it to 0, or use sac"),
        ("nec", Line, "nec does not"),
        ("dqn", lambda: gym.wrappers.ClipReward(Line(), 0, 1), "which ClipReward does not change"),
    ],
)
def test_what_cannot_be_relabelled_is_refused(train, preset, env, message):
    with pytest.raises(InputError, match=message):
        train({"replay.hindsight": 4}, env, preset)


def test_check_suggests_it_on_a_goal_env_only():
    def suggests(**settings):
        return "replay.hindsight=4" in "".join(check("sac", QUICK | settings)["notes"])

    goal_env = {"env.id": f"{GOALS}:PointMass"}
    assert suggests(**goal_env)
    assert not suggests(**goal_env, **{"replay.hindsight": 2})
    assert not suggests(**{"env.id": "Pendulum-v1"})


@pytest.mark.slow
@pytest.mark.parametrize(("copies", "least", "most"), [(4, 0.9, 1), (0, 0, 0.2)])
def test_dqn_learns_to_flip_ten_bits_only_with_it(train, copies, least, most):
    settings = {"replay.hindsight": copies, "agent.gamma": 0.9, "stop.steps": 12_000}
    settings |= {"network.hidden": [128], "replay.capacity": 50_000, "learner.batch_size": 128}
    settings |= {"replay.samples_per_insert": 32, "agent.epsilon.steps": 4000, "agent.n_step": 1}
    run = train(settings, env := lambda: BitFlipping(10))
    lengths = np.array(distrl.evaluate(run, 100, env=env).lengths)
    assert least <= (lengths < 10).mean() <= most


class OnlyBatches(Line):
    def step(self, action):
        self.seen["achieved_goal"] += 1
        at, goal = (one[0] for one in self.seen.values())
        return self.seen, -float(at != goal), False, at == self.length, {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -1.0 * (np.linalg.norm(achieved_goal - desired_goal, axis=1) > 0.5)


def test_a_compute_reward_for_batches_gives_the_copies_of_one_for_single_goals(tmp_path):
    batched, single = (
        replayed(tmp_path / one.__name__, one, agent__n_step=3) for one in (OnlyBatches, Line)
    )
    assert batched == single
    assert len(single) > 3


def halved(env):
    def halve(seen):
        return {key: values / 20 for key, values in seen.items()}

    return gym.wrappers.TransformObservation(env, halve, env.observation_space)


def shifted(env):
    def shift(seen):
        return seen | {"desired_goal": seen["desired_goal"] + 10}

    return gym.wrappers.TransformObservation(env, shift, env.observation_space)


def test_goals_that_are_rounded_to_float32_are_no_disagreement():
    class Close(Line):
        def step(self, action):
            exact = 9 + 1e-3 / 3
            return self.seen | {"achieved_goal": np.float32([exact])}, 9 - exact, False, True, {}

        def compute_reward(self, achieved_goal, desired_goal, info):
            return -np.linalg.norm(achieved_goal - desired_goal, axis=-1)

    assert make_plan("dqn", {"replay.hindsight": 1}, Close).env.has_goals


class Bonus(Line):
    def step(self, action):
        seen, reward, *rest = super().step(action)
        return seen, reward + 10 * (reward == 0), *rest


class Overeager(Line):
    def compute_terminated(self, achieved_goal, desired_goal, info):
        return achieved_goal[0] == desired_goal[0]


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        (lambda: halved(OnlyBatches()), "compute_reward gives -0 and the env gave -1"),
        (lambda: shifted(Line(goal=2, ends_at_goal=True)), "gives -1 and the env gave -0"),
        (lambda: Bonus(goal=2), "compute_reward gives -0 and the env gave 10"),
        (lambda: Overeager(goal=2), "compute_terminated gives True and the env gave False"),
    ],
)
def test_an_env_whose_own_goal_gives_another_outcome_is_refused(env, cause):
    with pytest.raises(InputError, match=cause):
        make_plan("dqn", {"replay.hindsight": 1}, env)
