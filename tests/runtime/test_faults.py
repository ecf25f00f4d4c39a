"""Runs on a real Ray whose processes are killed, stopped and starved of disk."""

import os
import re
import signal
import subprocess
import time
from types import SimpleNamespace

import pytest

import distrl
from tests.support import TINY, curve, is_alive, live_command, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
ENDLESS = {"env.id": f"{TINY}:Faulty", "stop.steps": None, "checkpoint.every_seconds": 1}
UNHURRIED = ENDLESS | {"env.kwargs.seconds": 0.002}
"""A run that leaves the CPU to the processes that the test waits for."""
ROLES = ("actor", "evaluator", "replay", "learner", "coordinator")

shares_battered = pytest.mark.xdist_group("battered")


def log(command):
    file = command.folder / "train.log"
    return file.read_text() if file.exists() else ""


def saved_steps(command):
    return [int(steps) for steps in re.findall(r"checkpoint \d+, at (\d+) steps", log(command))]


def wait_for_learning(command):
    def is_running(summary):
        return summary["status"] == "running"

    updates = command.wait_for(is_running)["updates"]
    return command.wait_for(
        lambda summary: is_running(summary) and summary["updates"] > updates + 200
    )


def wait_for_successor(command, role, pid):
    return command.wait_for(lambda _: command.pid(role) not in (pid, None))


@pytest.fixture(scope="module")
def battered(tmp_path_factory):
    """One run, in which each role is killed in turn, and then an actor falls silent."""
    folder = tmp_path_factory.mktemp("battered")
    settings = UNHURRIED | {"eval.every_steps": 500, "env.kwargs.child": True}
    settings |= {"replay.capacity": 10**6, "replay.shards": 2, "actors.envs_total": 2}
    settings |= {"learner.device_cache": True, "env.step_timeout_seconds": 10}

    def kill(role):
        command.wait_for(lambda _: command.pid(role))
        saved, pid = saved_steps(command)[-1], command.pid(role)
        children = [one for one in command.family if is_alive(one) and one.ppid() == pid]
        os.kill(pid, signal.SIGKILL)
        wait_for_successor(command, role, pid)
        summary = wait_for_learning(command)
        wait_until(lambda: not any(map(is_alive, children)), 15)
        return SimpleNamespace(saved=saved, children=children, summary=summary)

    def evaluations():
        return len(curve(distrl.load_run(command.folder), "eval/score"))

    with live_command(folder / "run", settings, cwd=folder) as command:
        command.wait_for(lambda summary: summary["score"] and saved_steps(command))
        kills = {role: kill(role) for role in ROLES}
        so_far = evaluations()
        command.wait_for(lambda _: evaluations() > so_far)
        os.kill(silent := command.pid("actor"), signal.SIGSTOP)
        wait_for_successor(command, "actor", silent)
        wait_for_learning(command)
        command.process.terminate()
        return SimpleNamespace(
            kills=kills, silent=silent, ending=command.ending(), log=log(command)
        )


@shares_battered
@pytest.mark.parametrize("role", ROLES)
def test_a_killed_role_is_replaced_and_the_run_goes_on(battered, role):
    kill, count = battered.kills[role], ROLES.index(role) + 1
    assert bool(kill.children) == (role == "actor") or role == "evaluator"
    assert (kill.summary["restarts"], kill.summary["device"]["cache"]) == (count, True)
    assert kill.summary["env_steps"] > kill.saved < kill.summary["replay_size"] + 200
    assert kill.summary["replay_size"] < kill.summary["env_steps"] + 200


@shares_battered
def test_an_actor_that_falls_silent_is_replaced(battered):
    assert f"(process {battered.silent}) has stopped answering" in battered.ending.errors


@shares_battered
def test_each_fault_gets_one_warning(battered):
    names = ("actor 0", "the evaluator", "replay shard 0", "the learner", "the coordinator")
    # This env pays the same for every action.
    lines = [one for one in battered.ending.errors.splitlines() if "random policy" not in one]
    assert [line.split(" (process")[0] for line in lines] == [
        f"warning: {name}" for name in (*names, "actor 0")
    ]


@shares_battered
def test_two_roles_take_the_run_back_to_a_checkpoint_and_no_step_is_recorded_twice(battered):
    assert battered.log.count("going on from the checkpoint") == 2
    rows = distrl.load_run(battered.ending.folder).metrics().to_pylist()
    steps = [row["env_steps"] for row in rows if row["name"] == "train/score"]
    assert steps == sorted(set(steps))


@shares_battered
def test_sigterm_after_all_those_faults_leaves_nothing(battered):
    assert (battered.ending.status, battered.ending.survivors) == (143, [])


@pytest.mark.parametrize(("name", "fault"), [("reinforce", "hang"), ("mfec", "crash")])
def test_an_env_that_hangs_or_crashes_is_restarted_until_the_budget_is_spent(tmp_path, name, fault):
    settings = ENDLESS | {"env.kwargs": {"fault": fault, "at": 200}, "env.step_timeout_seconds": 2}
    settings |= {"max_restarts": 1, "checkpoint.every_seconds": None}
    settings |= {"agent.round_steps": 100} if name == "reinforce" else {}
    with live_command(tmp_path / "run", settings, name) as command:
        status, _, errors = command.finish()
        assert (status, command.survivors()) == (1, [])
    summary = command.summary()
    assert (summary["restarts"], saved_steps(command)) == (1, [summary["env_steps"]])
    assert 4 * 200 < summary["env_steps"] < 2 * 4 * 200
    assert errors.endswith("1 times in a row (max_restarts).\n")
    if fault == "hang":
        assert "time.sleep(600)" in errors
        assert re.findall(r'File "(.*?)"', errors) == [str(TINY)]


def test_a_dead_shard_past_the_budget_still_leaves_a_checkpoint_with_its_chunks(tmp_path):
    with live_command(tmp_path / "run", UNHURRIED | {"max_restarts": 0}) as command:
        command.wait_for(lambda _: saved_steps(command))
        saved = saved_steps(command)[-1]
        os.kill(pid := command.pid("replay"), signal.SIGKILL)
        status, _, errors = command.finish()
        assert (status, command.survivors()) == (1, [])
    assert errors.startswith(f"error: replay shard 0 (process {pid}) died")
    steps = command.summary()["env_steps"]
    assert saved_steps(command)[-1] == steps
    more = {"runtime": "inline", "stop.steps": steps + 1}
    summary = distrl.resume(command.folder, more, progress=False).summary
    assert summary["replay_size"] >= min(5000, saved - 20)


def test_a_second_ctrl_c_does_not_wait_for_a_slow_env(tmp_path):
    settings = ENDLESS | {"env.kwargs": {"fault": "hang", "at": 100}}
    with live_command(tmp_path / "run", settings) as command:
        command.wait_for(lambda summary: summary["env_steps"] > 300)
        for _ in range(2):
            os.killpg(command.process.pid, signal.SIGINT)
            time.sleep(0.5)
        status, _, errors = command.finish()
        assert (status, errors, command.survivors()) == (130, "", [])


def test_a_driver_killed_in_mid_save_resumes_from_the_last_complete_checkpoint(tmp_path):
    settings = UNHURRIED | {"runtime": "inline", "network.hidden": [2000, 2000]}
    with live_command(tmp_path / "run", settings | {"replay.warmup": 5000}) as command:
        command.wait_for(lambda _: saved_steps(command))
        while True:
            if any(command.folder.glob("checkpoints/0*/.*.partial")):
                command.process.send_signal(signal.SIGSTOP)
                if any(command.folder.glob("checkpoints/0*/.*.partial")):
                    break
                command.process.send_signal(signal.SIGCONT)
        command.process.kill()
        command.process.wait()
    saved = saved_steps(command)[-1]
    distrl.resume(command.folder, {"stop.steps": saved + 1}, progress=False)
    assert "it was never finished" in log(command)
    assert f"checkpoint at {saved} steps" in log(command)
    assert not list(command.folder.rglob("*.partial"))


def test_a_full_disk_is_reported_and_harms_no_checkpoint(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs the right to mount a small disk")
    try:
        with live_command(disk / "run", ENDLESS | {"runtime": "inline"}) as command:
            command.wait_for(lambda _: saved_steps(command))
            with pytest.raises(OSError, match="No space"):
                (disk / "filler").write_bytes(bytes(2**23))
            while "a checkpoint could not be saved" not in (
                line := command.process.stderr.readline()
            ):
                assert line.startswith("warning: ")
            command.process.terminate()
            assert command.finish()[0] == 1
        (disk / "filler").unlink()
        more = {"stop.steps": command.summary()["env_steps"] + 5000}
        assert distrl.resume(command.folder, more, progress=False).summary["replay_size"] == 5000
        assert "going on from the checkpoint" in log(command)
        assert "is not complete" not in log(command)
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)
