"""Envs that raise."""

import re

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv

import distrl
from distrl.errors import RunError
from tests import tiny
from tests.support import TINY, curve, run_inline


def test_one_that_raises_now_and_then_is_made_anew_and_its_episode_is_only_cut(tmp_path, capsys):
    (diary := tmp_path / "diary").mkdir()
    settings = {"env.kwargs": {"fault": "raise", "at": 25, "diary": str(diary)}}
    system = run_inline(tmp_path / "run", settings | {"eval.every_steps": 500}, tiny.Faulty)
    chunks = system.shards[0].unsaved(0, False, np.inf).chunks
    ends = np.concatenate([one.frames["observation"][one.terminated, 2] for one in chunks])
    assert set(ends) == {6}, "only an episode's seventh step ends it"
    run = distrl.load_run(tmp_path / "run")
    assert run.summary["replay_size"] == run.summary["env_steps"]
    assert set(curve(run, "train/score")) == set(curve(run, "eval/score")) == {7}
    made = [file.read_text().splitlines() for file in diary.iterdir()]
    assert len(made) > run.summary["restarts"] > 50
    assert all(lines[-1] == "closed" for lines in made)
    assert capsys.readouterr().err.count("warning: an env raised at") == 1
    assert "the simulator broke" in (run.path / "train.log").read_text()


@pytest.mark.parametrize("limit", [0, 3])
def test_one_that_always_raises_fails_the_run_once_with_its_traceback(train, limit):
    settings = {"env.kwargs": {"fault": "raise", "at": 3}, "max_restarts": limit}
    with pytest.raises(RunError, match="the simulator broke") as caught:
        train(settings, tiny.Faulty)
    assert re.findall(r'File "(.*?)"', str(caught.value)) == [str(TINY)]
    assert ("3 times in a row" in str(caught.value)) == bool(limit)


def test_making_it_anew_may_fail_too(train):
    made = []

    def env():
        made.append(None)
        if len(made) in (7, 8):
            raise ConnectionError("the port is still taken")
        return tiny.Faulty("raise" if len(made) == 3 else None)

    assert train({"stop.steps": 400}, env).summary["restarts"] == 3


class Brittle(CartPoleVectorEnv):
    steps_taken = 0

    def step(self, action):
        self.steps_taken += 1
        if self.steps_taken == 150:
            raise KeyError("the simulator broke")
        return super().step(action)


def test_a_vector_env_is_made_anew_whole(train, monkeypatch):
    spec = gym.spec("CartPole-v1")
    monkeypatch.setattr(spec, "vector_entry_point", Brittle)
    summary = train({"env.id": "CartPole-v1"}).summary
    assert (summary["restarts"], summary["replay_size"]) == (2, summary["env_steps"])
