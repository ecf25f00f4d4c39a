"""Evaluation on another env and by another metric, and `on_eval`."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import optuna
import pytest

import distrl
from distrl.errors import InputError
from distrl.experiments.formatting import facts, one_line
from tests import tiny
from tests.support import ROOT, TINY, curve, distrl_in_process, launched

EVALUATED = {"eval.every_steps": 200, "eval.episodes": 2, "stop.steps": 1000}


class Shop(tiny.Constant):
    """Action 1 pays `price`. Each step costs the price less that."""

    def __init__(self, price=1, length=4):
        super().__init__(length=length)
        self.price = price

    def reward(self, action):
        return self.price * action

    def step(self, action):
        costs = {"cost": self.price * (1 - action), "stats": {"one": 1}, "price": self.price}
        return *super().step(action)[:4], costs


SHOP = {"env.id": f"{__file__}:Shop", "agent.gamma": 0, "env.summed_info": ["cost", "stats/one"]}


def test_evaluation_has_its_own_env_in_the_run_and_afterwards(train):
    settings = {"env.kwargs": {"length": 3, "price": 2}, "eval": {"env": {"kwargs": {"price": 5}}}}
    run = train(SHOP | EVALUATED | settings)
    assert (set(curve(run, "train/price")), set(curve(run, "eval/price"))) == ({2}, {5})
    result = distrl.evaluate(run, 2)
    assert (result.mean, result.info) == (15, {"cost": 0, "price": 5, "stats/one": 3})
    done = distrl_in_process("eval", run.path, "env.kwargs.length=7", "--json")
    assert json.loads(done.stdout)["mean"] == 35
    assert distrl.load_policy(run).make_env().unwrapped.price == 2
    assert "Did you mean env.kwargs?" in distrl_in_process("eval", run.path, "env.kwarg=1").stderr
    assert distrl_in_process("eval", run.path, "agent.gamma=1").returncode == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"eval.env.id": f"{TINY}:three_doors"}, "other spaces or masks"),
        ({"eval.env.kwargs.prise": 2}, "eval.env: .*prise"),
        ({"eval.env.kwarg": {}}, "Did you mean eval.env.kwargs"),
        ({"eval.env.max_episode_steps": 2, "env.exclusive": True}, "would be a second"),
    ],
)
def test_an_evaluation_env_that_cannot_work_is_refused(train, settings, message):
    with pytest.raises(InputError, match=message):
        train(SHOP | EVALUATED | settings)


def test_a_cost_is_minimised_and_called_by_its_name(train):
    settings = SHOP | EVALUATED | {"eval.metric": "cost", "eval.mode": "min", "seed": 1}
    summary = train(settings | {"stop.score": 0.5, "replay.warmup": 500}).summary
    assert (summary["stop_reason"], summary["best_score"]) == ("stop.score", 0)
    assert facts(summary)["cost"].startswith("0 (best 0 ± 0, random")
    assert "| cost 0 (best" in one_line(summary)


def test_a_function_is_scored_like_a_policy():
    choices = iter([0, 0, 1, 1, 1, 0] * 9)
    overrides = {"env.summed_info": ["cost"], "env.kwargs.length": 2}
    result = distrl.evaluate(lambda seen: next(choices), 3, env=Shop, overrides=overrides)
    assert (result.returns, result.info["cost"]) == ([0, 2, 1], 1)
    assert result.stderr == pytest.approx(3**-0.5)
    highest = distrl.evaluate(
        lambda seen, action_mask: action_mask.nonzero()[0][-1], env=lambda: tiny.Masked("info")
    )
    assert highest.mean == 3
    assert distrl.evaluate(lambda seen: 0, env="CartPole-v1").mean < 12
    with pytest.raises(InputError, match="a function, and its env="):
        distrl.evaluate(lambda seen: 0)


@pytest.mark.parametrize("runtime", ["inline", pytest.param("ray", marks=pytest.mark.slow)])
def test_on_eval_comes_for_every_multiple_in_order_and_sets_the_training_envs(train, runtime):
    events = []

    def on_eval(event):
        events.append(event)
        event.set_env_attr("price", np.int64(3))

    settings = {"runtime": runtime, "eval.every_steps": 50, "stop.steps": 400}
    run = train(SHOP | EVALUATED | settings | {"actors.sync_every_steps": 120}, on_eval=on_eval)
    assert [event.env_steps for event in events] == list(range(50, 401, 50))
    assert [event.score for event in events] == curve(run, "eval/score")[:8]
    assert all(event.score == 4 * event.policy.act(np.ones(3)) for event in events)
    last = events[-1]
    assert (last.info["price"], last.metrics["train/price"], last.run_path) == (1, 3, run.path)
    before = len(curve(run, "train/price"))
    more = {"runtime": "inline", "stop.steps": 600}
    distrl.resume(run.path, more, on_eval=events.append, progress=False)
    assert [event.env_steps for event in events] == list(range(50, 601, 50))
    assert set(curve(run, "train/price")[before:]) == {3}


def test_an_attribute_is_applied_whenever_it_is_set_and_only_then(train):
    class Inflation(Shop):
        level = 0

        def reset(self, **options):
            self.price += 1
            return super().reset(**options)

    def on_eval(event):
        event.set_env_attr("price" if event.env_steps <= 400 else "level", 0)

    settings = EVALUATED | {"eval.env.max_episode_steps": 9, "actors.envs_total": 1}
    run = train(settings, Inflation, on_eval=on_eval)
    # From step 400 on, 150 episodes have each raised the price.
    assert 130 < curve(run, "train/price")[-1] <= 152


def test_an_env_that_is_made_anew_gets_the_attributes_again(train):
    class Brittle(Shop):
        def reset(self, **options):
            if self.state[1] == 20:
                raise KeyError("the till broke")
            return super().reset(**options)

    run = train(EVALUATED, Brittle, on_eval=lambda event: event.set_env_attr("price", 3))
    assert run.summary["restarts"] > 4
    assert curve(run, "train/price")[-8:] == [3] * 8


@pytest.mark.parametrize("prunes", [False, True])
def test_a_run_that_on_eval_stops_is_saved_and_finished(train, prunes):
    def on_eval(event):
        if event.env_steps == 400 and prunes:
            raise optuna.TrialPruned
        return event.env_steps < 400

    try:
        train(SHOP | EVALUATED | {"run_dir": "run"}, on_eval=on_eval)
    except optuna.TrialPruned:
        assert prunes
    else:
        assert not prunes
    summary = distrl.load_run("run").summary
    assert (summary["status"], summary["stop_reason"]) == ("finished", "callback")
    assert 400 <= summary["checkpoint_steps"] == summary["env_steps"] < 600


@pytest.mark.parametrize(
    ("settings", "name", "value", "message"),
    [
        ({}, "prize", 2, "names 'prize', and the env has no such attribute"),
        ({}, "price", Path(), "give numbers, text, lists or mappings"),
        ({}, "price", [{1: 2}], "use text for the keys"),
        ({"eval.every_steps": None}, "price", 2, "on_eval needs evaluations"),
    ],
)
def test_a_curriculum_that_would_do_nothing_is_refused(train, settings, name, value, message):
    with pytest.raises(InputError, match=message):
        train(SHOP | EVALUATED | settings, on_eval=lambda event: event.set_env_attr(name, value))


def test_a_misspelt_summed_key_gets_a_note(train, capsys):
    train(SHOP | {"env.summed_info": ["costs"], "stop.steps": 10})
    assert (
        "names costs, which the env's info has not held so far. Did you mean cost?"
        in capsys.readouterr().err
    )


def test_a_run_goes_on_after_a_misspelt_attribute_is_corrected(train):
    with pytest.raises(InputError):
        train(SHOP | EVALUATED | {"run_dir": "a"}, on_eval=lambda one: one.set_env_attr("prize", 2))
    run = distrl.resume("a", on_eval=lambda one: one.set_env_attr("price", 2), progress=False)
    assert curve(run, "train/price")[-1] == 2


def test_episodes_in_borrowed_envs_are_played_out_past_the_next_multiple(train):
    settings, events = {"actors.envs_each": 4, "env.kwargs.length": 70, "eval.every_steps": 50}, []
    train(SHOP | EVALUATED | settings | {"stop.steps": 600}, on_eval=events.append)
    assert [event.env_steps for event in events][:12] == list(range(50, 601, 50))


def test_multiples_that_were_passed_without_on_eval_get_no_event(train):
    run, events = train(SHOP | {"stop.steps": 500}), []
    more = {"eval.every_steps": 100, "stop.steps": 700, "eval.metric": "sold"}
    with pytest.raises(InputError, match="no episode's last info"):
        distrl.resume(run.path, more, on_eval=events.append, progress=False)
    assert [(one.env_steps, np.isnan(one.score)) for one in events] == [(600, True), (700, True)]


HANGING = """
import sys, threading, distrl
from tests.support import QUICK
name, runtime = sys.argv[1:]
def hang(given):
    if name == "on_eval" or given["updates"]:
        threading.Event().wait()
settings = {"runtime": runtime, "run_dir": "run", "stop.steps": None, "eval.every_steps": 500}
distrl.train("dqn", QUICK | settings | {"env.id": "CartPole-v1"}, **{name: hang})
"""


@pytest.mark.slow
@pytest.mark.parametrize(("name", "runtime"), [("on_eval", "ray"), ("callback", "inline")])
def test_a_callback_that_hangs_is_named_and_a_signal_still_saves(tmp_path, name, runtime):
    command, variables = [sys.executable, "-c", HANGING, name, runtime], {"PYTHONPATH": str(ROOT)}
    with launched(command, tmp_path / "run", env=os.environ | variables) as live:
        live.wait_for(lambda summary: summary["bottleneck"] == name)
        assert f"your {name}, which has not returned" in distrl_in_process("status", "run").stdout
        live.process.terminate()
        ending = live.ending()
    assert (ending.summary["status"], ending.survivors) == ("interrupted", [])
    assert ending.summary["checkpoint_steps"] == ending.summary["env_steps"] > 0
