"""Whole runs on a real Ray, with real signals.

A start of Ray costs tens of CPU seconds. So a fixture plays a run to its end, and the tests of one
`xdist_group` each look at a part of what it left.
"""

import ipaddress
import json
import os
import re
import select
import shutil
import signal
import socket
import time
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import psutil
import pytest

import distrl
from tests import tiny
from tests.support import (
    COMMAND,
    EXCLUSIVE,
    QUICK,
    TINY,
    curve,
    desktop,
    distrl_command,
    distrl_in_process,
    launched,
    live_command,
)

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
ENDLESS = {"env.id": f"{TINY}:Faulty", "stop.steps": None}

shares_cartpole = pytest.mark.xdist_group("cartpole")
shares_pair = pytest.mark.xdist_group("pair")
shares_terminated = pytest.mark.xdist_group("terminated")
shares_from_python = pytest.mark.xdist_group("from_python")


def learning(summary):
    return summary["updates"] > 0


def with_diary_and_child(folder):
    (diary := folder / "diary").mkdir()
    return ENDLESS | {"env.kwargs.diary": str(diary), "env.kwargs.child": True}


@pytest.fixture(scope="module")
def cartpole(tmp_path_factory):
    """The preset as it is, with every socket watched.

    Any HTTP request would go to this fixture's own proxy, and so would not leave the machine.
    """
    folder = tmp_path_factory.mktemp("cartpole")
    (home := folder / "home").mkdir()
    trace, addresses, listeners = folder / "trace", set(), 0
    strace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,bind", "-o", str(trace)]
    prefix = strace if shutil.which("strace") else []
    arguments = [*prefix, *COMMAND, "train", "cartpole", "run_dir=run"]
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        names = ("http_proxy", "https_proxy", "all_proxy")
        environment = os.environ | {case(name): url for name in names for case in (str, str.upper)}
        environment |= {"no_proxy": "", "NO_PROXY": "", "HOME": str(home)}
        with launched(arguments, folder / "run", env=environment, cwd=folder) as command:
            while command.process.poll() is None:
                command.summary()
                pids = {process.pid for process in command.family}
                for connection in psutil.net_connections("inet"):
                    if connection.pid in pids:
                        addresses |= {end.ip for end in (connection.laddr, connection.raddr) if end}
                        listeners += connection.status == psutil.CONN_LISTEN
                time.sleep(0.5)
            ending = command.ending()
        requests = select.select([proxy], [], [], 0)[0]
    if prefix:
        addresses |= set(re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', trace.read_text()))
    return SimpleNamespace(
        ending=ending, addresses=addresses, listeners=listeners, requests=requests, home=home
    )


@shares_cartpole
def test_the_cartpole_preset_solves_cartpole(cartpole):
    ending = cartpole.ending
    assert (ending.status, ending.errors) == (0, "")
    assert ending.output.endswith("It is in run\nScore it:  distrl eval run\n")
    assert distrl.evaluate(ending.folder, 100).mean >= 450


@shares_cartpole
def test_a_run_listens_on_and_connects_to_loopback_only(cartpole):
    assert (cartpole.ending.status, cartpole.requests) == (0, [])
    assert cartpole.listeners
    parsed = [ipaddress.ip_address(address) for address in cartpole.addresses]
    assert [
        one for one in parsed if not (getattr(one, "ipv4_mapped", None) or one).is_loopback
    ] == []


@shares_cartpole
def test_a_run_writes_nothing_in_the_home_folder(cartpole):
    assert list(cartpole.home.iterdir()) == []


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Two runs at once. The large one finishes, and then the one on a slow env gets a Ctrl-C."""
    folder = tmp_path_factory.mktemp("pair")
    slow_settings = with_diary_and_child(folder) | {"env.kwargs.seconds": 0.05}
    slow_settings |= {"actors.sync_every_steps": 100_000, "replay.warmup": 20}
    (folder / "a folder").mkdir()
    shutil.copy(TINY, folder / "a folder/neighbour.py")
    (folder / "a folder/doors.py").write_text(
        "import neighbour\ndef make():\n    return neighbour.three_doors()\n"
    )
    settings = {"env.id": "a folder/doors.py:make", "actors.count": 3, "replay.shards": 2}
    settings |= {"stop.steps": 6000, "eval.every_steps": 2000}
    (temporary := folder / ("a long name " * 10)).mkdir()
    environment = os.environ | {"TMPDIR": str(temporary)}
    with live_command(folder / "slow", slow_settings, cwd=folder) as slow:
        steps = slow.wait_for(learning)["env_steps"]
        alone = slow.wait_for(lambda summary: summary["env_steps"] > steps + 40)
        with live_command(folder / "é run", settings, env=environment, cwd=folder) as command:
            large = command.ending()
        steps = slow.summary()["env_steps"]
        after = slow.wait_for(lambda summary: summary["env_steps"] > steps + 40)
        os.killpg(slow.process.pid, signal.SIGINT)
        return SimpleNamespace(large=large, slow=slow.ending(), alone=alone, after=after)


@shares_pair
def test_a_run_that_finishes_leaves_nothing_behind_even_with_odd_paths(pair):
    assert (pair.large.status, pair.large.errors, pair.large.survivors) == (0, "", [])


@shares_pair
def test_many_actors_and_shards_keep_the_ratio_and_learn(pair):
    summary = pair.large.summary
    assert summary["updates"] * 32 / summary["env_steps"] == pytest.approx(8, rel=0.05)
    assert summary["score"] == 1
    assert max(curve(distrl.load_run(pair.large.folder), "actors/policy_lag")) > 0


@shares_pair
def test_each_role_has_a_process_of_its_own(pair):
    processes = pair.large.summary["processes"]
    assert sorted(process["role"] for process in processes) == [
        *["actor"] * 3,
        *("coordinator", "driver", "evaluator", "learner", "replay", "replay"),
    ]
    assert len({process["pid"] for process in processes}) == 9


@shares_pair
def test_a_file_trains_on_ray_and_is_scored_from_another_folder(pair):
    done = distrl_command("eval", pair.large.folder, "--json", cwd="/")
    assert json.loads(done.stdout)["mean"] == 1


@shares_pair
def test_a_run_is_unharmed_by_another_that_starts_and_ends_beside_it(pair):
    assert (pair.after["status"], pair.after["restarts"]) == ("running", 0)


@shares_pair
def test_a_slow_env_is_flushed_by_time_and_named_the_bottleneck(pair):
    sizes = curve(distrl.load_run(pair.slow.folder), "replay/size")
    assert len(set(sizes)) > 5, "the steps arrive long before a rollout of 100,000 is whole"
    assert pair.alone["bottleneck"] == "env"


@pytest.fixture(scope="module")
def interrupted(pair):
    return pair.slow


@pytest.fixture(scope="module")
def terminated(tmp_path_factory):
    """A run of NEC whose whole group gets SIGTERM."""
    folder = tmp_path_factory.mktemp("terminated")
    settings = with_diary_and_child(folder) | {"env.kwargs.seconds": 0.002}
    settings |= {"checkpoint.every_seconds": None, "replay.capacity": 10**6}
    with live_command(folder / "run", settings, "nec", cwd=folder) as command:
        command.wait_for(lambda summary: summary["updates"] > 200)
        os.killpg(command.process.pid, signal.SIGTERM)
        return command.ending()


@pytest.mark.parametrize(
    ("fixture", "number"),
    [
        pytest.param("interrupted", signal.SIGINT, marks=shares_pair),
        pytest.param("terminated", signal.SIGTERM, marks=shares_terminated),
    ],
)
def test_a_signal_to_the_whole_group_keeps_the_policy_and_closes_the_envs(request, fixture, number):
    ending = request.getfixturevalue(fixture)
    assert (ending.status, ending.errors, ending.survivors) == (128 + number, "", [])
    assert f"interrupted by {number.name}" in ending.output
    assert ending.summary["status"] == "interrupted"
    assert distrl.evaluate(ending.folder, 1).lengths == [7]
    diaries = [file.read_text().splitlines() for file in ending.folder.parent.glob("diary/*")]
    assert {(lines[0], lines[-1]) for lines in diaries} == {(f"home {Path.home()}", "closed")}


@shares_terminated
def test_sigterm_loses_nothing_and_the_run_goes_on_with_other_actors_and_shards(terminated):
    assert "Resume it: distrl resume" in terminated.output
    before = terminated.summary
    more = [f"stop.steps={before['env_steps'] + 500}", "actors.count=2", "replay.shards=2"]
    assert distrl_in_process("resume", terminated.folder, *more).returncode == 0
    after = distrl.load_run(terminated.folder).summary
    assert after["replay_size"] == after["env_steps"] >= before["env_steps"] + 500
    assert after["updates"] > before["updates"]
    log = (terminated.folder / "train.log").read_text()
    assert f"checkpoint at {before['env_steps']} steps" in log


def test_ctrl_c_while_ray_starts(tmp_path):
    with live_command(tmp_path / "run", ENDLESS) as command:
        command.wait_for(lambda _: len(command.family) > 1)
        os.killpg(command.process.pid, signal.SIGINT)
        status, _, errors = command.finish()
        assert (status, errors, command.survivors()) == (130, "", [])


def test_an_env_that_always_raises_shows_its_own_frames_once(tmp_path):
    settings = ENDLESS | {"env.kwargs": {"fault": "raise", "at": 3}, "actors.count": 2}
    with live_command(tmp_path / "run", settings) as command:
        status, _, errors = command.finish()
        assert (status, command.survivors()) == (1, [])
    assert "the simulator broke" in errors
    assert re.findall(r'File "(.*?)"', errors) == [str(TINY)]


@pytest.fixture(scope="module")
def from_python(tmp_path_factory):
    """Two runs from this process: a prefilled one on a local class, and one on a lambda."""
    folder = tmp_path_factory.mktemp("from_python")

    class Local(tiny.Counter):
        pass

    def process_state():
        numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        return [*map(signal.getsignal, numbers), dict(os.environ)]

    def train(name, settings, env):
        settings = QUICK | {"runtime": "ray", "run_dir": str(folder / name)} | settings
        return SimpleNamespace(run=distrl.train("dqn", settings, env=env, progress=False), env=env)

    rows = [
        {"observation": [0, 0, step], "next_observation": [0, 0, step + 1]}
        | {"action": 0, "reward": 1, "terminated": step == 9}
        for step in range(10)
    ]
    pd.DataFrame(rows * 500).to_parquet(file := folder / "steps.parquet")
    prefill = {"replay.prefill": str(file), "replay.shards": 2, "replay.capacity": 7000}
    states, screen = [process_state()], desktop(folder)
    others = set(psutil.Process().children())
    prefilled = train("prefilled", prefill | {"stop.steps": 64}, Local)
    exclusive = train("exclusive", EXCLUSIVE, lambda: screen())
    states.append(process_state())
    return SimpleNamespace(
        prefilled=prefilled,
        exclusive=exclusive,
        states=states,
        children=set(psutil.Process().children()) - others,
    )


@shares_from_python
def test_python_trains_twice_on_envs_that_only_this_process_knows(from_python):
    for one, length in ((from_python.prefilled, 3), (from_python.exclusive, 30)):
        assert one.run.summary["status"] == "finished"
        assert distrl.evaluate(one.run, 1, env=one.env).lengths == [length]


@shares_from_python
def test_training_leaves_the_callers_process_as_it_was(from_python):
    before, after = from_python.states
    assert (after, from_python.children) == (before, set())


@shares_from_python
def test_every_shard_gets_its_share_of_a_prefill(from_python):
    summary = from_python.prefilled.run.summary
    assert summary["replay_size"] == 5000 + summary["env_steps"]


@shares_from_python
def test_an_exclusive_env_exists_once_and_never_waits_within_an_episode(from_python):
    run, env = from_python.exclusive.run, from_python.exclusive.env
    assert len(curve(run, "eval/score")) >= 3
    assert (run.summary["episodes"], run.summary["replay_size"]) == (20, 600)
    assert distrl.evaluate(run, 3, env=env).lengths == [30] * 3
