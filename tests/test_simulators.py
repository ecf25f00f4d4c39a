import json
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

import distrl
from distrl.errors import InputError, UserCodeError
from distrl.runtime.driver import trust
from distrl.runtime.plan import make_plan
from distrl.simulators import Program, from_loop, protocol
from tests.support import QUICK, ROOT, distrl_in_process, leaving_no_child

PROGRAM = "distrl.simulators:Program"
SPACES = {
    "observation_space": {"type": "box", "low": [0, 0], "high": [1, None]},
    "action_space": {"type": "discrete", "n": 2},
}


def looped(function):
    return from_loop(function, Box(0, 99, (1,)), Discrete(2))


def test_a_loop_gives_its_rewards_masks_and_end():
    def episode(decide, seed):
        first = decide([seed], reward=0.5, action_mask=[1, 0])
        second = decide([1], 2.0, {"cost": 3}, [1, 1])
        return ([2], 10 * first + second) if seed else ([2], 0, False, True, {"late": 1})

    env = looped(episode)
    assert env.reset(seed=7) == ([7], {"action_mask": [1, 0]})
    assert env.step(3) == ([1], 2.5, False, False, {"cost": 3, "action_mask": [1, 1]})
    assert env.step(4) == ([2], 34, True, False, {})
    env.reset(seed=0), env.step(0)
    assert env.step(0) == ([2], 0, False, True, {"late": 1})


def test_a_loop_that_needs_no_decision_is_one_step():
    env = looped(lambda decide, seed: ([seed], 5))
    assert env.reset()[0] != env.reset()[0]
    assert env.step(0)[1:3] == (5, True)


def test_masks_hold_though_most_episodes_need_no_decision(train):
    actions = []

    def episode(decide, seed):
        if seed % 5 == 0:
            actions.append(decide([0], action_mask=[0, 1]))
        return [1], 0

    train({"stop.steps": 300, "actors.stepping": "serial"}, looped(episode))
    assert len(actions) > 30
    assert set(actions) == {1}


def test_an_action_at_a_bound_is_sent_as_the_program_wrote_that_bound():
    assert protocol.request({"action": np.float32([0.1])}) == b'{"action": [0.1]}\n'


def test_a_cut_episode_unwinds_and_leaves_no_thread(train):
    begun, ended, threads = [], [], set(threading.enumerate())

    def endless(decide, seed):
        begun.append(seed)
        try:
            while True:
                try:
                    decide([0])
                except Exception:
                    continue
        finally:
            ended.append(seed)

    given = {"env.max_episode_steps": 5, "stop.steps": 200, "actors.stepping": "serial"}
    train(given | {"eval.every_steps": 100}, looped(endless))
    assert len(begun) > 40
    assert sorted(begun) == sorted(ended)
    for thread in set(threading.enumerate()) - threads:
        thread.join(10)
    assert set(threading.enumerate()) <= threads


def swallowing(decide, seed):
    while True:
        try:
            decide([0])
        except BaseException:
            continue


def diverging(decide, seed):
    decide([0])
    return [0], 1 / 0


def late_mask(decide, seed):
    decide([0])
    decide([0], action_mask=[1, 0])


@pytest.mark.parametrize(
    ("function", "kind", "message"),
    [
        (swallowing, InputError, "in place of `except:`"),
        (diverging, UserCodeError, r"(?s)last\):\n  File [^\n]*in diverging.*ZeroDivisionError"),
        (late_mask, InputError, "with some decisions and not with others"),
        (lambda decide, seed: None, InputError, r"returned None. Return \(observation, reward\)"),
        (lambda decide, seed: ([0], 0, False, False, {}), InputError, "neither terminated nor"),
    ],
)
def test_a_loop_that_goes_wrong_says_how(function, kind, message):
    with pytest.raises(kind, match=message):
        make_plan("dqn", QUICK, looped(function))


def script(body, spaces=SPACES):
    lines = ["import json, sys, time", f"print({json.dumps(spaces)!r})", "for line in sys.stdin:"]
    return [sys.executable, "-Suc", "\n".join([*lines, f"  {body}"])]


def test_a_program_may_log_and_end_lines_as_windows_does(capsys):
    spaces = {
        "type": "dict",
        "spaces": {"at": {"type": "discrete", "n": 9}, "x": SPACES["observation_space"]},
    }
    answer = "{'observation': {'at': 3, 'x': [0, 2]}, 'terminated': 0, 'info': json.loads(line)}"
    body = f"print('a log {{}}'); print(json.dumps({answer}), end='\\r\\n')"
    with Program(script(body, dict.fromkeys(SPACES, spaces))) as env:
        assert env.action_space == Dict(at=Discrete(9), x=Box(0, np.float32([1, np.inf])))
        assert env.reset(seed=5, options={"day": 2})[1] == {"reset": 5, "options": {"day": 2}}
        observation, *others = env.step({"at": np.int64(1), "x": np.float32([0.5, 1])})
    assert (observation["at"], list(observation["x"])) == (3, [0, 2])
    assert others == [0, False, False, {"action": {"at": 1, "x": [0.5, 1]}}]
    assert capsys.readouterr().err == "a log {}\n" * 2


def answering(line):
    return f"print({line!r})"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (answering('{"observation": [0, nan]}'), r'line {"observation": \[0, nan\]}\nInvalid JSON'),
        (answering('{"observation": [0, NaN]}'), r"finite numbers in the shape \[2\]"),
        (answering('{"observation": [0]}'), r"in the shape \[2\]"),
        (answering('{"observation": [0, 1], "rewards": 1}'), "Did you mean reward"),
        (answering('{"observation": [0, 1], "reward": null}'), "'reward': Input should be"),
        (answering('{"reward": 1}'), "'observation': Field required"),
        (answering('{"observation": [0, 1]}\n{"observation": [1, 1]}'), "Nothing had been asked"),
        ("while True: print('chatter\\n' * 999)", r"(?s)more than 4.0 MiB.*chatter"),
        ("while True: print('{' * 9999, end='')", "more than 4.0 MiB"),
        ("while True: print('x' * 999, file=sys.stderr)", "more than 4.0 MiB"),
        (
            "print('\\x1b[2Jthinking'); time.sleep(99)",
            r'(?s)flushed.*sent {"reset".*\\x1b\[2Jthink',
        ),
        ("sys.exit('no licence')", r"(?s)exited with status 1.*no licence"),
    ],
)
def test_a_program_that_goes_wrong_is_quoted_and_ended(body, message):
    given = {"env.id": PROGRAM, "env.kwargs.command": script(body), "env.step_timeout_seconds": 5}
    with leaving_no_child(), pytest.raises(distrl.DistrlError, match=message):
        make_plan("dqn", QUICK | given)


def test_a_command_never_reaches_a_shell():
    with pytest.raises(InputError, match=r"cannot be started.*each argument in a list"):
        Program("touch a; touch b")
    with pytest.raises(UserCodeError, match=r"\$\(touch a\) ; 5"):
        Program(["echo", "$(touch a)", ";", 5])
    with pytest.raises(UserCodeError, match="silence_seconds"):
        Program(["sleep", "99"], silence_seconds=0.2)
    assert not list(Path().iterdir())


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_c_program_is_trained_and_played_and_only_trust_starts_it(train):
    subprocess.run(["cc", ROOT / "docs/examples/corridor.c", "-o", "corridor"], check=True)
    given = {"env.id": PROGRAM, "env.kwargs.command": ["./corridor"], "stop.score": 6}
    run = train(given | {"stop.steps": 30_000, "eval.every_steps": 1000})
    file = shutil.copy(run.path / "best.safetensors", "lone.safetensors")
    played = distrl_in_process("play", file, "--json", "--", "./corridor")
    assert run.summary["best_score"] == json.loads(played.stdout)["mean"] == 6
    other = distrl_in_process(
        "play", file, "--", *script("pass", SPACES | {"action_space": {"type": "discrete", "n": 3}})
    )
    assert "this policy was trained on others" in other.stderr
    for env in (None, PROGRAM, Program):
        with pytest.raises(InputError, match="trust-code"):
            distrl.evaluate(file, env=env)
    own = {"env.kwargs.command": ["./corridor"]}
    assert distrl.evaluate(file, env=PROGRAM, overrides=own).mean == 6
    with pytest.raises(InputError, match=r"start the command .*Set env\.kwargs\.command"):
        trust.vouch(run.path / "config.yaml", {"env.id": PROGRAM})
    assert "env.kwargs.command" in trust.vouch(run.path / "config.yaml", {"env.id": PROGRAM} | own)


@pytest.mark.slow
def test_the_simpy_model_is_trained_to_beat_its_rule():
    file = ROOT / "docs/examples/clinic.py"
    given = {"env.id": f"{file}:clinic", "runtime": "inline", "stop.steps": 50_000}
    run = distrl.train("ppo", given, progress=False)
    result = distrl.evaluate(run, 100, baseline=f"{file}:if_there_is_room")
    assert result.gain > 3 * result.gain_stderr
