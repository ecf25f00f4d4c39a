"""What an env gives is read in the one way that fits, or else the run asks."""

import math
from pathlib import Path
from typing import ClassVar

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces

import distrl
from distrl.envs.spaces.actions import DiscreteActions
from distrl.errors import InputError
from distrl.policies.onnx_graph import export_onnx
from distrl.runtime.plan import make_plan
from tests import quirks, tiny
from tests.support import QUICK

CROSS = [[0, 1], [1, 0]]
BOARDS = {
    "cells": ([3, 3], [[0, 1, 0], [1, 0, 0], [0, 0, 0]], CROSS, "auto"),
    "padded rows": ([3, 4], [[1, 1, 0, 0], [0, 0, 0, 1]], [[0, 3], [1, 3]], "auto"),
    "cells past the padding": ([2, 3], [[0, 0, 1], [1, 0, 0]], [[0, 2], [1, 0]], "auto"),
    "four cells": ([2, 2], CROSS, CROSS, "joint"),
    "two rows": ([2, 4], [[1, 1, 0, 0], [0, 0, 0, 1]], [[0, 3], [1, 3]], "per_element"),
    "four flat cells": ([2, 2], [0, 1, 1, 0], CROSS, "joint"),
    "four flat values": ([2, 2], [1, 1, 0, 1], [[0, 1], [1, 1]], "per_element"),
}


@pytest.mark.parametrize("name", ["dqn", "ppo"])
@pytest.mark.parametrize("board", BOARDS)
def test_a_mask_is_read_by_its_shape(train, name, board):
    sizes, mask, legal, layout = BOARDS[board]
    settings = {"env.kwargs": {"sizes": sizes, "mask": mask, "legal": legal}, "max_restarts": 0}
    settings |= {"stop.steps": 600, "agent.gamma": 0} | (
        {"agent.rollout_steps": 16} if name == "ppo" else {}
    )
    if layout != "auto":
        with pytest.raises(InputError, match=r"env\.action_mask_layout=joint"):
            train(settings, quirks.Board, name)
    run = train(settings | {"env.action_mask_layout": layout}, quirks.Board, name)
    assert distrl.evaluate(run).mean == 5
    assert distrl.load_policy(run).act([0, 1], np.array(mask)).tolist() == legal[1]


def test_a_mask_that_is_transposed_is_refused():
    kwargs = {"sizes": [3, 4], "mask": np.ones((4, 3)).tolist(), "legal": []}
    with pytest.raises(InputError, match=r"in the shape \(4, 3\)"):
        make_plan("dqn", {"env.kwargs": kwargs}, quirks.Board)


def test_a_stored_codec_reads_a_mask_by_its_number_of_flags_as_it_did():
    stored = DiscreteActions((2,), "int64", (0, 0), (2, 2))
    assert stored.encode_mask(np.array(CROSS)).tolist() == [False, False, True, False]


def test_a_vector_env_has_to_say_when_it_resets():
    class Silent(quirks.Pool):
        metadata: ClassVar = {}

    with pytest.raises(InputError, match=r'Add metadata = \{"autoreset_mode"'):
        make_plan("dqn", QUICK, Silent)


def test_clip_action_leaves_the_bounds_that_it_clips_to():
    def bowl():
        return tiny.Bowl(low=(0, 0), high=(4, 8))

    for settings, env in (
        ({"env.wrappers": ["ClipAction"]}, bowl),
        ({}, lambda: gym.wrappers.ClipAction(bowl())),
    ):
        assert make_plan("sac", settings, env).env.recipe.codec.actions.high == (4, 8)


def test_infinity_reaches_the_env_also_from_a_stored_run(train):
    run = train({"env.kwargs.limit": -math.inf, "stop.steps": 8}, quirks.Shop)
    distrl.resume(run, ["stop.steps=16"], progress=False)
    assert distrl.load_policy(run).make_env().others == {"limit": -math.inf}


@pytest.mark.parametrize("level", [0.0, 20.0])
def test_a_small_change_in_a_feature_that_never_varied_has_a_small_effect(train, level):
    kwargs = {"level": level, "scale": 1e-6}
    run = train({"env.kwargs": kwargs, "agent.gamma": 0, "stop.steps": 800}, quirks.Thermometer)
    assert distrl.evaluate(run, overrides={"env.kwargs.level": level + 0.001}).mean == 5
    seen = np.float32([[1e-6, 0, level + 0.001], [0, 1e-6, level + 0.001]])
    policy = distrl.load_policy(run)
    assert policy.value(seen[0]) == pytest.approx(policy.value([1e-6, 0, level]), abs=0.01)
    export_onnx(policy, Path("policy.onnx"))
    (actions,) = onnxruntime.InferenceSession("policy.onnx").run(None, {"observation": seen})
    assert actions.tolist() == [0, 1]


def test_a_huge_observation_is_refused_before_it_is_made():
    class Huge(quirks.Lamp):
        observation_space = spaces.MultiBinary(10**8)

        def reset(self, **options):
            pytest.fail("it was reset")

    with pytest.raises(InputError, match="100,000,000 values, and the limit is 16,777,216"):
        make_plan("dqn", QUICK, Huge)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("sac", {"agent.target_entropy": 1}, "Set it below ln 2"),
        ("ppo", {"learner.batch_size": 1}, "Set it to at least 2"),
        ("ppo", {"agent.clip": 0}, "Set it above 0"),
        ("ppo", {"eval.epsilon": 1}, "Set it below 1"),
        ("reinforce", {"agent.round_steps": 1}, "Set it to at least 2"),
        ("ppo", {"eval.missing": 0}, "every episode has a score"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(name, settings, message):
    with pytest.raises(InputError, match=message):
        make_plan(name, settings, tiny.Bowl)
