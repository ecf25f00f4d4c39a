"""Runs on a real Ray whose processes are killed, stopped and starved of disk."""

import os
import re
import signal
import subprocess
import time

import pytest

import distrl
from tests.support import TINY, curve, distrl_command, is_alive, live_command, wait_until

pytestmark = pytest.mark.slow
ENDLESS = {"env.id": f"{TINY}:Faulty", "stop.steps": None, "checkpoint.every_seconds": 1}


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


def test_each_role_is_killed_in_turn_and_the_run_goes_on(tmp_path):
    settings = ENDLESS | {"eval.every_steps": 500, "env.kwargs": {"child": True}}
    settings |= {"replay.capacity": 10**6, "replay.shards": 2, "actors.envs_total": 2}
    settings |= {"learner.device_cache": True}
    with live_command(tmp_path / "run", settings) as command:
        command.wait_for(lambda summary: summary["score"] and saved_steps(command))
        for count, role in enumerate(("actor", "evaluator", "replay", "learner", "coordinator"), 1):
            command.wait_for(lambda _, role=role: command.pid(role))
            saved, pid = saved_steps(command)[-1], command.pid(role)
            children = [one for one in command.family if is_alive(one) and one.ppid() == pid]
            assert bool(children) == (role == "actor") or role == "evaluator"
            os.kill(pid, signal.SIGKILL)
            wait_for_successor(command, role, pid)
            summary = wait_for_learning(command)
            assert (summary["restarts"], summary["device"]["cache"]) == (count, True)
            assert summary["env_steps"] > saved < summary["replay_size"] + 200
            wait_until(lambda children=children: not any(map(is_alive, children)), 15)
        evaluations = len(curve(distrl.load_run(command.folder), "eval/score"))
        command.wait_for(
            lambda _: len(curve(distrl.load_run(command.folder), "eval/score")) > evaluations
        )
        command.process.terminate()
        status, _, errors = command.finish()
        assert (status, command.survivors()) == (143, [])
    assert [line.split(" (process")[0] for line in errors.splitlines()] == [
        f"warning: {name}"
        for name in ("actor 0", "the evaluator", "replay shard 0", "the learner", "the coordinator")
    ]
    assert log(command).count("going on from the checkpoint") == 2
    steps = [
        row["env_steps"]
        for row in distrl.load_run(command.folder).metrics().to_pylist()
        if row["name"] == "train/score"
    ]
    assert steps == sorted(set(steps))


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


def test_an_actor_that_falls_silent_is_replaced(tmp_path):
    with live_command(tmp_path / "run", ENDLESS | {"env.step_timeout_seconds": 1}) as command:
        wait_for_learning(command)
        os.kill(pid := command.pid("actor"), signal.SIGSTOP)
        wait_for_successor(command, "actor", pid)
        wait_for_learning(command)
        command.process.terminate()
        assert "has stopped answering" in command.finish()[2]
        assert command.survivors() == []


def test_a_dead_shard_past_the_budget_still_leaves_a_checkpoint_with_its_chunks(tmp_path):
    with live_command(tmp_path / "run", ENDLESS | {"max_restarts": 0}) as command:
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


def test_sigterm_loses_nothing_and_the_run_goes_on_with_other_actors_and_shards(tmp_path):
    settings = ENDLESS | {"checkpoint.every_seconds": None, "replay.capacity": 10**6}
    with live_command(tmp_path / "run", settings, "nec") as command:
        wait_for_learning(command)
        command.process.terminate()
        status, output, _ = command.finish()
    assert (status, "Resume it: distrl resume" in output) == (143, True)
    before = command.summary()
    more = [f"stop.steps={before['env_steps'] + 500}", "actors.count=2", "replay.shards=2"]
    assert distrl_command("resume", command.folder, *more).returncode == 0
    after = command.summary()
    assert after["replay_size"] == after["env_steps"] >= before["env_steps"] + 500
    assert after["updates"] > before["updates"]
    assert f"checkpoint at {before['env_steps']} steps" in log(command)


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
    settings = ENDLESS | {"runtime": "inline", "network.hidden": [2000, 2000]}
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
