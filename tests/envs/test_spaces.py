"""Tiny envs in every space, whose best policy is known."""

import json
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import (
    Box,
    Dict,
    Discrete,
    Graph,
    MultiBinary,
    MultiDiscrete,
    Sequence,
    Text,
    Tuple,
)

import distrl
from distrl.errors import InputError
from distrl.runtime.plan import make_plan
from tests import tiny
from tests.support import ROOT, run_inline

BLANK = np.zeros((6, 6, 3), np.uint8)
CASES = {
    "offset actions": (Discrete(3), int, Discrete(3, start=-1), (1, -1, 0)),
    "offset observations": (Discrete(5, start=10), lambda k: 10 + 2 * k),
    "tuple": (Tuple([Discrete(2), Box(0, 1, (1,))]), lambda k: (k % 2, [k // 2])),
    "multi-discrete": (
        MultiDiscrete([2, 3], start=[-1, 5]),
        lambda k: np.array([k % 2 - 1, 5 + k // 2]),
    ),
    "multi-binary": (MultiBinary([2, 2]), lambda k: np.eye(4, dtype=np.int8)[k].reshape(2, 2)),
    "multi-discrete actions": (
        Discrete(3),
        int,
        MultiDiscrete([3, 1, 2], np.int8),
        ([2, 0, 1], [0, 0, 0], [1, 0, 1]),
    ),
    "multi-binary actions": (Discrete(3), int, MultiBinary(2), ([0, 1], [1, 1], [1, 0])),
    "keys in any order": (
        Dict(b=Box(0, 9, (1,)), a=Box(0, 9, (1,))),
        lambda k: dict([("a", [k]), ("b", [2 - k])][:: np.random.choice([1, -1])]),
    ),
    "nested, with an image": (
        Dict(eye=Box(0, 255, BLANK.shape, np.uint8), body=Dict(leg=Tuple([Box(0, 9, (2,))]))),
        lambda k: {"eye": BLANK + 255 * (k == 2), "body": {"leg": (np.array([k % 2, 0]),)}},
    ),
    "float64": (Box(0, 9, (1,), np.float64), lambda k: np.array([k / 3])),
    "int": (Box(0, 9, (1,), np.int64), lambda k: np.array([k])),
    "bool": (Box(0, 1, (3,), bool), lambda k: np.arange(3) == k),
    "no axes": (Box(0, 9, ()), float),
    "lists": (Box(0, 9, (2, 2)), lambda k: [[k, 0], [1, 2]]),
    "thousands": (Box(0, 1e4, (1,)), lambda k: [5000.0 + k]),
    "mixed scales": (Box(-np.inf, np.inf, (2,)), lambda k: [k * 1e-4, np.random.normal() * 1e4]),
}


@pytest.fixture(autouse=True)
def _seeded():
    np.random.seed(0)


def answers(path, name):
    """What a saved policy does in each case, checked to be in the env's own space."""
    env, policy = tiny.Match(*CASES[name]), distrl.load_policy(path)
    actions = [policy.act(env.show(case)) for case in range(3)]
    assert all(env.action_space.contains(action) for action in actions)
    assert all(type(action) is int or action.dtype == env.action_space.dtype for action in actions)
    return np.array(actions).tolist()


@pytest.mark.slow
def test_every_space_is_learned_and_the_policy_acts_in_a_new_process(train):
    expected = {}
    for name, case in CASES.items():
        run = train(
            {"agent.epsilon": 1, "stop.steps": 1000, "run_dir": name},
            lambda case=case: tiny.Match(*case),
        )
        expected[name] = list(tiny.Match(*case).answers)
        assert answers(run, name) == expected[name], name
    code = (
        f"import json, sys; sys.path.insert(0, {str(ROOT)!r});"
        "from tests.envs.test_spaces import *;"
        "print(json.dumps({name: answers(name + '/last.safetensors', name) for name in CASES}))"
    )
    assert (
        json.loads(subprocess.check_output([sys.executable, "-c", code], timeout=100)) == expected
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["thousands", "mixed scales"])
def test_the_default_preset_learns_at_any_scale_thanks_to_normalisation(name):
    def learned(normalize):
        settings = {"runtime": "inline", "stop.steps": 4000, "network.normalize": normalize}
        run = distrl.train("dqn", settings, env=lambda: tiny.Match(*CASES[name]), progress=False)
        return distrl.evaluate(run, 30, env=lambda: tiny.Match(*CASES[name])).mean == 1

    assert learned(normalize=True)
    assert not learned(normalize=False)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("float64", "float32"),
        ("bool", "bool"),
        ("multi-binary", "bool"),
        ("multi-discrete", "uint8"),
    ],
)
def test_the_replay_keeps_small_types_small(tmp_path, name, dtype):
    system = run_inline(tmp_path, {"stop.steps": 100}, lambda: tiny.Match(*CASES[name]))
    assert system.shards[0].sample(1).frames["observation"].dtype == dtype


@pytest.mark.parametrize("stack", [1, 2])
@pytest.mark.parametrize("source", ["info", "observation", "method"])
def test_masks_hold_in_exploration_the_greedy_choice_and_the_target(train, source, stack):
    settings = {
        "env.kwargs.source": source,
        "agent.epsilon": 0.7,
        "agent.gamma": 1,
        "agent.n_step": 1,
    }
    settings |= {
        "agent.tau": 0.1,
        "env.frame_stack": stack,
        "eval.every_steps": 500,
        "eval.epsilon": 0.5,
    }
    run = train(settings, tiny.Masked)
    policy = distrl.load_policy(run, last=True)
    assert distrl.evaluate(policy, 2).returns == [3, 3]
    observation, _ = policy.make_env().reset()
    given = {} if source == "observation" else {"action_mask": [1, 1, 1, 0]}
    assert policy.q_values(observation, **given) == pytest.approx([1, 2, 3, -np.inf], abs=0.1)
    assert policy.act(observation, action_mask=[1, 0, 0, 0]) == 0
    for method in (policy.act, policy.value, policy.q_values) if given else ():
        with pytest.raises(InputError, match="Pass action_mask="):
            method(observation)


def test_masks_can_be_ignored():
    plan = make_plan("dqn", {"env.id": "Taxi", "env.use_action_mask": False})
    assert plan.env.recipe.codec.mask_source is None


def test_a_mask_may_give_each_element_of_an_action_its_own_flags():
    actions = make_plan(
        "dqn", {}, lambda: tiny.Match(*CASES["multi-discrete actions"])
    ).env.recipe.codec.actions
    allowed = np.flatnonzero(actions.encode_mask(([1, 0, 1], [1], [0, 1])))
    assert actions.decode(allowed).tolist() == [[0, 0, 1], [2, 0, 1]]


class FourValues(tiny.Counter):
    def step(self, action):
        return self.state, 0.0, False, {}


class BareReset(tiny.Counter):
    def reset(self):
        return self.state


class Stuck(tiny.Counter):
    def action_masks(self):
        return [0, 0]


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (lambda: tiny.Match(Discrete(3), int, MultiBinary(30)), "1,073,741,824 combinations"),
        (lambda: tiny.Match(Discrete(3), int, Dict(a=Box(0, 1))), "Use ppo"),
        (lambda: tiny.Match(Text(5), str), "observation_space is a Text space"),
        (lambda: tiny.Match(Dict(g=Graph(Box(0, 1), None)), str), r"\['g'\] is a Graph space"),
        (lambda: tiny.Match(Sequence(Discrete(2)), str), "Sequence space"),
        (
            lambda: tiny.Match(Box(0, 1, (3,)), lambda k: np.zeros(4)),
            r"shape \(4,\), and should have \(3,\)",
        ),
        (lambda: tiny.Match(Box(0, 1, (3,)), lambda k: 0.5), r"shape \(\)"),
        (lambda: tiny.Match(Box(0, 1, (3,)), lambda k: None), "not an array of numbers"),
        (lambda: tiny.Match(Discrete(3), lambda k: 3), "holds 3, which is outside"),
        (lambda: tiny.Match(Dict(a=Discrete(3)), lambda k: {"b": k}), "no part `a`"),
        (
            lambda: tiny.Match(Discrete(3), int, Box(0, np.float32([1, np.inf]))),
            "dimension 1 runs.*finite bounds",
        ),
        (
            lambda: tiny.Match(Discrete(3), int, Box(-3.4e38, 3.4e38, (1,))),
            "dimension 0 runs.*finite bounds",
        ),
        (FourValues, "expected 5, got 4.*old gym.*terminated, truncated"),
        (lambda: gym.wrappers.TimeLimit(FourValues(), 5), "expected 5, got 4.*old gym"),
        (BareReset, "'seed'.*old gym"),
        (Stuck, "allows no action"),
        (object, "not an env. Subclass gymnasium.Env"),
        (gym.Env, "has no observation_space"),
        (tiny.Counter(), "takes a class or a function"),
    ],
)
def test_what_cannot_be_used_gets_one_message(env, message):
    with pytest.raises(InputError, match=message) as refusal:
        make_plan("dqn", {}, env)
    assert "\n" not in str(refusal.value)
