import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import distrl
from distrl import cli, registry
from distrl.config import presets
from tests.support import QUICK, ROOT, TINY, distrl_command, words


@pytest.fixture
def command(monkeypatch, capfd):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["distrl", *arguments])
        with pytest.raises(SystemExit) as ending:
            cli.main()
        return ending.value.code, *capfd.readouterr()

    return run


def test_help_imports_nothing_heavy():
    code = "import sys, distrl.cli; print({'torch', 'ray', 'numpy', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
    assert "train" in distrl_command("--help").stdout


def test_the_version_is_the_projects(command):
    version = re.search(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1]
    assert command("--version") == (0, f"distrl {version}\n", "")
    assert distrl.__version__ == version


def test_train_status_and_eval(command):
    status, output, _ = command(
        "train", "dqn", f"env.id={TINY}:three_doors", "run_dir=run", *words(QUICK)
    )
    assert status == 0
    assert output.splitlines()[-2:] == ["It is in run", "Score it:  distrl eval run"]
    assert json.loads(command("status", "run", "--json")[1]) == json.loads(
        Path("run/summary.json").read_text()
    )
    assert "finished at its budget of steps" in command("status", "run")[1]
    result = json.loads(command("eval", "run", "--episodes", "3", "--last", "--json")[1])
    assert result == {
        "mean": 1,
        "opponent": None,
        "std": 0,
        "returns": [1, 1, 1],
        "lengths": [1, 1, 1],
        "stderr": 0,
        "info": {"is_success": 1},
        "failed_episodes": 0,
        "infos": [{"is_success": 1}] * 3,
        "info_stderr": {"is_success": 0},
        "metric": "score",
        **dict.fromkeys(["baseline_score", "gain", "gain_stderr", "wins"]),
        "baseline_failed_episodes": 0,
        "at_most": {},
        "costs": {},
        "remark": "",
        "cutoff_steps": None,
    }
    assert command("eval", "run")[1].startswith("score 1 ± 0 (standard error) over 10 episodes")


def test_check_prints_the_plan_and_writes_nothing(command, tmp_path):
    status, output, _ = command(
        "check",
        "dqn",
        f"env.id={TINY}:Counter",
        "replay.samples_per_insert=64",
        "learner.batch_size=128",
    )
    assert status == 0
    assert all(
        part in output for part in ("Discrete(2)", "scores 4 over", "0.5 per step", "no time limit")
    )
    assert list(tmp_path.iterdir()) == []


def test_json_stands_alone_whatever_the_env_prints(command):
    Path("loud.py").write_text(
        "import os, gymnasium\ndef make():\n"
        "    print('a')\n    os.write(1, b'b')\n    return gymnasium.make('CartPole-v1')"
    )
    findings = json.loads(command("check", "dqn", "env.id=loud.py:make", "seed=3", "--json")[1])
    assert findings["config"]["seed"] == 3
    assert 15 < findings["random_policy"]["score"] < 30


def test_presets_lists_them_all(command):
    groups = [one.splitlines()[1::3] for one in command("presets")[1].split("\n\n")]
    starting, tuned, benchmarks = ([line.split()[0] for line in one] for one in groups)
    assert sorted([*starting, *tuned, *benchmarks]) == list(presets.files())
    assert starting == sorted([*registry.BUILT_IN, "control", "self-play", "xqc-gpu"])
    assert benchmarks == [name for name in presets.files() if name.startswith("bench-")]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "cartpol"], "Did you mean cartpole?"),
        (["train", "cartpole", "agent.gamma=2"], "agent.gamma is 2 (command line)"),
        (["status", "."], "is not a run"),
        (["eval", "."], "holds no policy"),
        (["eval", "nowhere"], "does not exist"),
        (["eval", __file__], "is not a distrl policy"),
    ],
)
def test_bad_input_is_one_line_and_status_2(command, tmp_path, arguments, message):
    status, output, errors = command(*arguments)
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert errors.startswith("error: ")
    assert message in errors
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "setting", "extra"),
    [
        ("Box2D", "env.id=LunarLander-v3", "box2d"),
        ("ale_py", "env.id=Pong-v4", "atari"),
        ("mlflow", "trackers=mlflow", "mlflow"),
    ],
)
def test_under_its_script_a_command_asks_once_for_the_extra_that_it_lacks(module, setting, extra):
    main = f"import sys; sys.modules['{module}'] = None; from distrl.cli import main; main()"
    script = Path("run")
    script.write_text(
        f'#!/bin/sh\necho "extras:$DISTRL_EXTRAS"\n'
        f'DISTRL_SCRIPT=$0 exec {sys.executable} -c "{main}" "$@"\n'
    )
    script.chmod(0o755)
    done = subprocess.run(["./run", "train", "cartpole", setting], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, f"extras:\nextras: {extra}\n")
    assert "missing" in done.stderr
