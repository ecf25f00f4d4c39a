import json
import os
import shlex
import signal
import subprocess
from pathlib import Path

import pytest

import distrl
from distrl import machine
from distrl.experiments.sweeps.grid import jobs_of, split_values
from distrl.experiments.sweeps.shares import Shares, share_out
from tests.support import COMMAND, QUICK, TINY, distrl_in_process, wait_until, words

SMALL = words(QUICK | {"env.id": f"{TINY}:Faulty", "stop.steps": 200, "max_restarts": 0})


def small(*more):
    keys = {word.partition("=")[0] for word in more}
    return ["dqn", *(word for word in SMALL if word.partition("=")[0] not in keys), *more]


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("1e-3, 1e-4", ["1e-3", "1e-4"]),
        ("[64,64],[32]", ["[64,64]", "[32]"]),
        ("{start: 1, end: 0, steps: 9},0.1", ["{start: 1, end: 0, steps: 9}", "0.1"]),
        ("'a,b',it's,o'clock", ["'a,b'", "it's", "o'clock"]),
    ],
)
def test_commas_inside_brackets_and_quotes_do_not_split(text, values):
    assert split_values(f"key={text}") == [f"key={value}" for value in values]


def test_every_run_has_a_folder_of_its_own_inside_the_sweeps():
    jobs = jobs_of(["dqn", "nec", "env.id=../a,..:a", "seed=7"], 2, Path("out"))
    assert [job.seed for job in jobs] == [7] * 4 + [8] * 4
    assert len({job.run_dir for job in jobs}) == 8
    assert all(job.run_dir.resolve().parents[1] == Path("out").resolve() for job in jobs)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (["agent.gamma=0.9"], "needs a config"),
        (["dqn", "agent.gamma=0.9,1.5"], "agent.gamma"),
        (["dqn", "learner.lr=1e-3,0.001"], "repeats another"),
        (["dqn", "seed=1,2"], "--seeds"),
        (["dqn", "run_dir=a"], "--out"),
        (["dqn", "learner.lr=1", "learner.lr=2"], "given twice"),
        (["dqn", "env.id=CartPole-v1,CartPol-v1"], "Did you mean CartPole-v1"),
    ],
)
def test_a_bad_variant_is_refused_before_any_run_starts(given, cause):
    with pytest.raises(distrl.InputError, match=cause):
        share_out(jobs_of(given, 1, Path("out")), None, print)
    assert not Path("out").exists()


def test_cores_memory_and_gpus_are_shared_out(monkeypatch, capsys):
    jobs = jobs_of(["cartpole", "actors.count=3"], 20, Path("out"))
    with monkeypatch.context() as large:
        large.setattr(machine, "cores", lambda: 16)
        large.setattr(machine, "free_memory", lambda: 2**40)
        large.setenv("CUDA_VISIBLE_DEVICES", "4,6")
        assert share_out(jobs, None, print) == Shares(4, 4, ["4", "6"])
        large.setattr(machine, "free_memory", lambda: 4 * 2**30)
        assert share_out(jobs, 8, print).slots == 2
    assert "memory allows 2 at once" in capsys.readouterr().out
    shares = Shares(3, 1, ["4", "6"])
    assert [shares.environment(slot)["CUDA_VISIBLE_DEVICES"] for slot in range(3)] == list("464")
    monkeypatch.setattr(os, "environ", os.environ | shares.environment(0))
    assert machine.cores() == 1


def test_a_dry_run_prints_commands_that_a_shell_can_run():
    done = distrl_in_process(
        "sweep", *small("network.hidden=[4,4],[8]"), "--out", "a $b", "--dry-run"
    )
    first, second = map(shlex.split, done.stdout.splitlines())
    assert (first[:2], second[-1], Path("a $b").exists()) == (
        ["distrl", "train"],
        "--resume",
        False,
    )
    assert distrl_in_process(*first[1:]).returncode == 0
    assert len(list(Path("a $b").glob("*/seed-0/summary.json"))) == 1


@pytest.mark.slow
def test_a_sweep_outlasts_a_failure_and_a_signal_and_resumes():
    def sweep(*more):
        return ["sweep", *small("env.kwargs.fault=raise,null", *more), "--out=out", "--jobs=2"]

    def summary(fault):
        file = Path(f"out/dqn+env.kwargs.fault={fault}/seed-0/summary.json")
        return json.loads(file.read_text()) if file.exists() else {}

    command = [*COMMAND, *sweep("stop.steps=null")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as first:
        wait_until(lambda: summary("raise").get("status") == "failed")
        wait_until(lambda: summary("null").get("updates"))
        os.killpg(first.pid, signal.SIGINT)
        assert first.wait(60) == 130
    assert summary("null")["status"] == "interrupted"
    steps = summary("null")["env_steps"] + 1000
    done = distrl_in_process(*sweep(f"stop.steps={steps}"))
    assert done.returncode == 1
    assert "1 of 2 failed" in done.stdout
    assert 'env.kwargs={"fault": null}' in done.stdout
    assert (summary("null")["status"], summary("null")["env_steps"] >= steps) == ("finished", True)
    log = Path("out/dqn+env.kwargs.fault=null/seed-0/train.log").read_text()
    assert f"checkpoint at {steps - 1000} steps" in log
    other = distrl_in_process(*sweep("agent.gamma=0.5"))
    assert (other.returncode, "Give another --out" in other.stderr) == (2, True)


def test_an_exclusive_env_has_one_run_at_a_time():
    jobs = jobs_of(["cartpole", "env.exclusive=true", "runtime=inline"], 2, Path("out"))
    assert share_out(jobs, None, print).slots == 1
    with pytest.raises(distrl.InputError, match="one run at a time"):
        share_out(jobs, 2, print)


def test_a_budget_that_was_raised_in_the_file_reaches_the_runs_that_exist():
    for steps in (64, 256):
        settings = QUICK | {"extends": "cartpole", "stop.steps": steps}
        Path("mine.yaml").write_text(json.dumps(settings))
        (job,) = jobs_of(["mine.yaml"], 1, Path("out"))
        run = distrl.train("mine.yaml", job.arguments[2:-1], resume=True, progress=False)
        assert steps <= run.summary["env_steps"] < steps + 4


def test_an_override_that_is_dropped_is_not_taken_for_a_retuned_preset():
    (job,) = jobs_of(small("agent.double=false"), 1, Path("out"))
    for _ in range(2):
        assert distrl_in_process(*job.arguments).returncode == 0
        with pytest.raises(distrl.InputError, match=r"holds a run with agent\.double=false"):
            jobs_of(small(), 2, Path("out"))
