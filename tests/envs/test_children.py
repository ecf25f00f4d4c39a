"""Envs in child processes."""

import contextlib
import dataclasses
import os
import signal
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest

import distrl
from distrl.envs.stepping import leaks
from distrl.errors import InputError, RunError, UserCodeError
from distrl.experiments import formatting
from distrl.replay.flow.control import TrainJob
from distrl.runtime.plan import make_plan
from distrl.runtime.plan.specs import Hardware
from tests import slow_envs, tiny
from tests.support import (
    QUICK,
    curve,
    distrl_in_process,
    is_alive,
    leaving_no_child,
    live_command,
    run_inline,
    wait_until,
    words,
)

FILE = slow_envs.__file__


def settings(name="Waiting", count=3, others=None, **arguments):
    own = {"env.id": f"{FILE}:{name}", "env.kwargs": arguments, "actors.envs_total": count}
    return QUICK | own | (others or {})


@contextlib.contextmanager
def opened(count=3, others=None, **arguments):
    recipe = make_plan("dqn", settings("Waiting", count, others, **arguments)).actor.recipe
    recipe = dataclasses.replace(recipe, in_lockstep=False)
    rng = np.random.default_rng(0)
    with leaving_no_child(), contextlib.closing(recipe.open(count, rng)) as envs:
        envs.reset()
        yield envs


def play(envs, until):
    """The episodes that end, and those that are lost, until `until` holds of both."""
    ended, lost = [], []
    while not until(ended, lost):
        ended += envs.step(np.ones(envs.count, int)).episodes
        lost += [one.env_index for one in envs.lost]
    return ended, lost


def test_inline_an_env_that_the_script_has_changed_stays_in_its_process(monkeypatch):
    make = slow_envs.Paying
    assert make_plan("dqn", QUICK, make).env.recipe.in_processes
    monkeypatch.setattr(slow_envs.Paying, "pay", 100.0)
    assert not make_plan("dqn", QUICK, make).env.recipe.in_processes


def test_auto_gives_processes_to_an_env_that_waits_and_one_actor_keeps_them_going(monkeypatch):
    many_cores = Hardware(32, 0)
    monkeypatch.setattr("distrl.runtime.plan.layout.this_machine", lambda *_: many_cores)
    plan = make_plan("dqn", settings(count=16, others={"runtime": "ray", "actors.count": "auto"}))
    assert (plan.actor.recipe.in_processes, plan.coordinator.actors) == (True, 1)
    assert not make_plan("dqn", QUICK, tiny.Counter).actor.recipe.in_processes
    assert not make_plan("dqn", settings(count=1)).actor.recipe.in_processes
    lock = threading.Lock()
    assert not make_plan(
        "dqn", QUICK, lambda: lock and slow_envs.Waiting()
    ).actor.recipe.in_processes
    with pytest.raises(InputError, match="factory cannot be pickled"):
        make_plan("dqn", QUICK | {"actors.stepping": "processes"}, lambda: lock and tiny.Counter())


@pytest.mark.parametrize(
    ("stepping", "advice"), [("serial", "actors.stepping=processes"), ("auto", "actors.envs_total")]
)
def test_check_and_the_bottleneck_say_that_the_env_waits(train, stepping, advice):
    given = settings(count=2, others={"actors.stepping": stepping}, seconds=[0.05])
    checked = distrl_in_process("check", "dqn", *words(given)).stdout
    assert "The env waits about" in checked
    assert advice in checked
    said = formatting.facts(train(given | {"stop.steps": 60}).summary)["bottleneck"]
    assert said.startswith("the env, whose steps wait")
    assert advice in said


def test_a_slow_env_holds_up_nobody_and_each_row_keeps_its_own_story():
    with opened(3, {"env.frame_stack": 2}, seconds=[0.002, 0.3, 0.02]) as envs:
        rng, given, scores, counts = np.random.default_rng(0), np.zeros(3), np.zeros(3), np.zeros(3)
        while counts[1] < 5:
            action, before = rng.integers(2, size=3), envs.observation["observation"]
            given = action if envs.ready is None else np.where(envs.ready, action, given)
            outcome = envs.step(action)
            now, stepped = envs.observation["observation"], outcome.stepped
            assert (outcome.reward == given * stepped).all()
            assert (now[stepped, 0] == before[stepped, 1]).all()
            assert (now[stepped, 1, 2] == before[stepped, 1, 2] + 1).all()
            assert envs.ready is None or (now == before)[~envs.ready].all()
            scores, counts = scores + outcome.reward, counts + stepped
            for episode in outcome.episodes:
                assert episode[1:4] == (scores[episode.env_index], 4, {"cost/fuel": 4})
                scores[episode.env_index] = 0
        assert counts[0] > 3 * counts[1]


@pytest.mark.parametrize(
    ("deed", "cause"),
    [("raises", "slow_envs.py"), ("crashes", "killed by signal 6"), ("hangs", "within 2 s")],
)
def test_a_child_that_fails_is_replaced_alone_and_keeps_its_attributes(tmp_path, deed, cause):
    with opened(3, {"env.step_timeout_seconds": 2}, folder=str(tmp_path)) as envs:
        envs.set_attributes({"bonus": 1})
        Path(f"{deed}-1").touch()
        meanwhile, lost = play(envs, lambda _, lost: lost)
        after, _ = play(envs, lambda ended, _: 1 in [one.env_index for one in ended])
        (fault,) = envs.take_faults()
    assert (lost, {one.score for one in meanwhile + after}) == ([1], {8})
    assert {one.env_index for one in meanwhile} == {0, 2}
    assert cause in fault
    assert Path("opened").read_text().split()[1::2] == ["True"] + ["False"] * 4
    assert deed != "hangs" or not is_alive_pid(int(Path("helper").read_text()))


def is_alive_pid(pid):
    return psutil.pid_exists(pid) and is_alive(psutil.Process(pid))


def test_a_child_that_leaks_is_replaced_between_its_episodes(tmp_path, monkeypatch):
    monkeypatch.setattr(leaks, "SECONDS_BETWEEN", 0.1)
    monkeypatch.setattr(leaks, "ALLOWED_BYTES", 2**20)
    monkeypatch.setattr(leaks, "URGENT", 1000)
    with opened(2, folder=str(tmp_path)) as envs:
        for _ in range(20):
            Path("leaks-0").touch()
            _, lost = play(envs, lambda ended, _: len(ended) > 60)
            if faults := envs.take_faults():
                break
        _, lost_later = play(envs, lambda ended, _: 0 in [one.env_index for one in ended])
    assert ("seems to leak" in faults[0], lost + lost_later) == (True, [])
    assert not list(tmp_path.glob("seat-*"))


def test_an_env_that_keeps_failing_ends_the_run_with_its_traceback(tmp_path):
    with opened(2, {"max_restarts": 2}, folder=str(tmp_path), length=-1) as envs:

        def keeps_failing(*_):
            Path("raises-0").touch()

        with pytest.raises(RunError, match=r"(?s)solver diverged.*2 times in a row"):
            play(envs, keeps_failing)


def test_random_kills_and_stops_lose_only_their_own_episodes(tmp_path):
    rng = np.random.default_rng(0)
    with opened(4, {"env.step_timeout_seconds": 1.5}, folder=str(tmp_path)) as envs:
        for number in range(8):
            holders = [int(one.name.split("-")[1]) for one in tmp_path.glob("seat-*")]
            victim = rng.choice(sorted(filter(is_alive_pid, holders)))
            os.kill(victim, signal.SIGKILL if number % 3 else signal.SIGSTOP)
            ended, lost = play(envs, lambda _, lost: lost)
            assert len(lost) == 1
            assert {one[1:3] for one in ended} == {(4, 4)}


@pytest.mark.parametrize("preset", ["dqn", "ppo", "reinforce"])
def test_inline_children_give_the_very_run_of_serial_envs(train, preset):
    def run(stepping):
        given = {"actors.stepping": stepping, "stop.steps": 300, "eval.every_steps": 150}
        run = train(settings(count=2, others=given | {"eval.episodes": 2}), preset=preset)
        arrays = distrl.load_policy(run, last=True)._model.state_dict()
        return curve(run, "eval/score"), {name: one.tolist() for name, one in arrays.items()}

    assert run("processes") == run("serial")


def test_staggered_steps_reach_the_replay_whole(tmp_path):
    given = settings(others={"agent.n_step": 2, "agent.gamma": 1}, seconds=[0.001, 0.004, 0.05])

    def out_of_step(system):
        system.actors[0].rows.singles._in_lockstep = False

    given |= {"stop.steps": 900, "actors.sync_every_steps": 400, "env.frame_stack": 2}
    system = run_inline(tmp_path / "run", given, before=out_of_step)
    (shard,) = system.shards
    assert shard.status().size == system.coordinator.status().env_steps
    for batch in system.learner.loader.fetch(TrainJob(0, 50, [shard.status().mass])).drawn:
        now, then = (one["observation"].numpy() for one in batch[:2])
        assert (then[:, 1, :2] == now[:, 1, :2]).all()
        assert (then[:, 1, 2] == np.minimum(now[:, 1, 2] + 2, 4)).all()
        assert (now[:, 0, 2] == np.maximum(now[:, 1, 2] - 1, 0)).all()


def test_evaluation_plays_slow_and_quick_episodes_out_side_by_side(train):
    run = train(settings("Seeded", 4, {"stop.steps": 40, "eval.every_steps": 40}))
    policy, scores = distrl.load_policy(run), []
    assert policy._header["eval_envs"] == {"count": 4, "in_processes": True}
    for count in (4, 2):
        policy._header["eval_envs"]["count"] = count
        scores.append(distrl.evaluate(policy, 9))
    del policy._header["eval_envs"]
    assert scores[0].returns == scores[1].returns
    assert scores[0].lengths == distrl.evaluate(policy, 9).lengths


def test_few_licences_are_enough_and_none_is_opened_twice(tmp_path, train):
    brief = {"stop.steps": 60, "eval.every_steps": 30, "eval.episodes": 3}
    given = settings(count=16, others=brief, folder=str(tmp_path), seats=3)
    run = train(given | {"env.max_instances": 3})
    assert (run.summary["restarts"], len(Path("opened").read_text().splitlines())) == (0, 1 + 3)
    with pytest.raises(UserCodeError, match=r"(?s)no seat is free.*env.max_instances"):
        train(given | {"actors.envs_total": 4})
    with pytest.raises(
        InputError, match=r"would open 4 envs, and env\.max_instances leaves them 2"
    ):
        train(given | {"env.max_instances": 3, "actors.envs_each": 4})


def test_an_env_that_is_slow_to_start_is_evaluated_in_one_instance(train):
    train(
        settings("SlowToStart", 3, {"stop.steps": 60, "eval.every_steps": 30, "eval.episodes": 3})
    )
    assert len(Path("opened").read_text().splitlines()) == 2 + 3 + 1, "trial, actor, evaluation"


def test_instances_that_share_a_world_across_processes_are_refused(train):
    with leaving_no_child(), pytest.raises(InputError, match="even in separate processes"):
        train(settings("OneServer", 2))


@pytest.mark.slow
@pytest.mark.parametrize("runtime", ["inline", "ray"])
def test_no_child_outlives_a_killed_driver_even_if_it_hangs(tmp_path, runtime):
    given = settings(others={"runtime": runtime, "stop.steps": 10**6}, folder=str(tmp_path))
    with live_command(tmp_path / "run", given) as live:
        live.wait_for(lambda summary: summary["env_steps"] > 100)
        Path("hangs-0").touch()
        wait_until(Path("helper").exists)
        family = psutil.Process(live.process.pid).children(recursive=True)
        live.process.kill()
        wait_until(lambda: not any(map(is_alive, family)), 20)
