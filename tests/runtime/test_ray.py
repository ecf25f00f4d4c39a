"""Whole runs on a real Ray, with real signals."""

import ipaddress
import os
import re
import shutil
import signal
import socket
import time
from pathlib import Path

import psutil
import pytest

import distrl
from tests import tiny
from tests.support import TINY, curve, distrl_command, live_command, wait_until

pytestmark = pytest.mark.slow
ENDLESS = {"env.id": f"{TINY}:Faulty", "stop.steps": None}


def learning(summary):
    return summary["updates"] > 0


def diaries(folder):
    return [file.read_text().splitlines() for file in folder.iterdir()]


def test_the_cartpole_preset_solves_cartpole():
    done = distrl_command("train", "cartpole", "run_dir=run")
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.endswith("It is in run\nScore it:  distrl eval run\n")
    assert distrl.evaluate("run", 100).mean >= 450


def test_many_actors_and_shards_keep_the_ratio_and_leave_nothing_behind(tmp_path):
    temporary = tmp_path / ("a long name " * 10)
    temporary.mkdir()
    settings = {"env.id": f"{TINY}:three_doors", "actors.count": 3, "replay.shards": 2}
    settings |= {"stop.steps": 6000, "eval.every_steps": 2000}
    environment = os.environ | {"TMPDIR": str(temporary)}
    with live_command(tmp_path / "é run", settings, env=environment) as command:
        status, _, errors = command.finish()
        assert (status, errors, command.survivors()) == (0, "", [])
    summary = command.summary()
    assert summary["updates"] * 32 / summary["env_steps"] == pytest.approx(8, rel=0.05)
    assert summary["score"] == 1
    roles = sorted(process["role"] for process in summary["processes"])
    assert roles == [
        *["actor"] * 3,
        "coordinator",
        "driver",
        "evaluator",
        "learner",
        "replay",
        "replay",
    ]
    assert len({process["pid"] for process in summary["processes"]}) == 9
    assert max(curve(distrl.load_run(command.folder), "actors/policy_lag")) > 0


def test_a_run_listens_on_and_connects_to_loopback_only(tmp_path):
    """Any HTTP request would go to this test's own proxy, and so would not leave the machine."""
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        names = ("http_proxy", "https_proxy", "all_proxy")
        environment = os.environ | {case(name): url for name in names for case in (str, str.upper)}
        environment |= {"no_proxy": "", "NO_PROXY": "", "HOME": str(tmp_path / "home")}
        (tmp_path / "home").mkdir()
        trace = tmp_path / "trace"
        strace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,bind", "-o", str(trace)]
        settings = ENDLESS | {"stop.seconds": 4, "eval.every_steps": 500}
        addresses, listeners = set(), 0
        prefix = strace if shutil.which("strace") else []
        with live_command(tmp_path / "run", settings, prefix=prefix, env=environment) as command:
            while command.process.poll() is None:
                command.summary()
                pids = {process.pid for process in command.family}
                for connection in psutil.net_connections("inet"):
                    if connection.pid in pids:
                        addresses |= {end.ip for end in (connection.laddr, connection.raddr) if end}
                        listeners += connection.status == psutil.CONN_LISTEN
                time.sleep(0.3)
            assert command.finish()[0] == 0
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()
    if prefix:
        addresses |= set(re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', trace.read_text()))
    assert listeners
    parsed = [ipaddress.ip_address(address) for address in addresses]
    assert [
        one for one in parsed if not (getattr(one, "ipv4_mapped", None) or one).is_loopback
    ] == []
    assert list((tmp_path / "home").iterdir()) == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_whole_group_keeps_the_policy_and_closes_the_envs(tmp_path, number):
    (diary := tmp_path / "diary").mkdir()
    settings = ENDLESS | {"env.kwargs": {"diary": str(diary), "child": True}}
    with live_command(tmp_path / "run", settings) as command:
        command.wait_for(learning)
        os.killpg(command.process.pid, number)
        status, output, errors = command.finish()
        assert (status, errors, command.survivors()) == (128 + number, "", [])
    assert f"interrupted by {number.name}" in output
    assert command.summary()["status"] == "interrupted"
    assert distrl.evaluate(command.folder, 1).lengths == [7]
    assert all(
        lines[0] == f"home {Path.home()}" and lines[-1] == "closed" for lines in diaries(diary)
    )


def test_ctrl_c_while_ray_starts(tmp_path):
    with live_command(tmp_path / "run", ENDLESS) as command:
        command.wait_for(lambda _: len(command.family) > 1)
        os.killpg(command.process.pid, signal.SIGINT)
        status, _, errors = command.finish()
        assert (status, errors, command.survivors()) == (130, "", [])


def test_a_killed_driver_leaves_nothing_and_status_says_so(tmp_path):
    with live_command(tmp_path / "run", ENDLESS | {"env.kwargs": {"child": True}}) as command:
        command.wait_for(lambda summary: summary["seconds"] > 3)
        assert distrl.load_run(command.folder).summary["status"] == "running"
        second = distrl_command("train", "cartpole", f"run_dir={command.folder}")
        assert (second.returncode, "another command" in second.stderr) == (2, True)
        command.process.kill()
        wait_until(lambda: not command.survivors(), seconds=15)
    assert distrl.load_run(command.folder).summary["status"] == "failed"


def test_an_env_that_always_raises_shows_its_own_frames_once(tmp_path):
    settings = ENDLESS | {"env.kwargs": {"fault": "raise", "at": 3}, "actors.count": 2}
    with live_command(tmp_path / "run", settings) as command:
        status, _, errors = command.finish()
        assert (status, command.survivors()) == (1, [])
    assert "the simulator broke" in errors
    assert re.findall(r'File "(.*?)"', errors) == [str(TINY)]


def test_two_runs_at_once_and_a_slow_env_flushed_by_time(tmp_path):
    slow = ENDLESS | {
        "env.kwargs": {"seconds": 0.05},
        "actors.sync_every_steps": 100_000,
        "replay.warmup": 20,
    }
    with (
        live_command(tmp_path / "slow", slow) as first,
        live_command(tmp_path / "quick", ENDLESS | {"stop.steps": 500}) as second,
    ):
        assert second.finish()[0] == 0
        steps = first.wait_for(learning)["env_steps"]
        summary = first.wait_for(lambda summary: summary["env_steps"] > steps + 40)
        assert summary["bottleneck"] == "actors"
        first.process.terminate()
        assert first.finish()[0] == 143


def test_python_trains_twice_on_envs_that_only_this_process_knows(train):
    class Local(tiny.Counter):
        pass

    def process_state():
        names = ("HOME", "PYTHONPATH", "PYTHONBREAKPOINT")
        return [*map(signal.getsignal, (signal.SIGINT, signal.SIGTERM)), *map(os.getenv, names)]

    before = process_state()
    for env in (Local, lambda: Local(ending="truncated")):
        run = train(
            {"runtime": "ray", "stop.steps": None},
            env,
            callback=lambda summary: not learning(summary),
        )
        assert run.summary["stop_reason"] == "callback"
        assert distrl.evaluate(run, 1, env=env).lengths == [3]
    assert process_state() == before
    assert psutil.Process().children() == []
