import os
import pty
import re
import subprocess

import pytest

from distrl.config.settings import AgentSettings, Config
from distrl.experiments import formatting
from distrl.experiments.display import Lines, sparkline
from distrl.replay.samples import ShardStatus
from distrl.roles.messages import RunStatus
from distrl.runtime.driver.summarizer import Summarizer
from tests.support import COMMAND, QUICK, words


def summary_after(busy, episodes=3, **config):
    settings = Config(agent=AgentSettings(name=""), stop={"steps": 4000}, **config)
    summarizer = Summarizer(settings, RunStatus())
    busy = dict(zip(("actors", "replay", "learner"), busy, strict=True))
    shards = [ShardStatus(0, 1000, 0, 1.0, 1000, 0)]
    summarizer.add(RunStatus(1000, 1000, 40, episodes, 10, (200, 2), 10, shards=shards, busy=busy))
    return summarizer.summary("running") | {"restarts": 0, "actors": 1, "actors_wanted": 1}


@pytest.mark.parametrize(
    ("busy", "role"), [((9, 1, 3), "actors"), ((2, 1, 9), "learner"), ((2, 9, 5), "replay")]
)
def test_the_busiest_role_is_the_bottleneck(busy, role):
    assert formatting.facts(summary_after(busy))["bottleneck"].startswith(f"the {role}")


def test_free_running_sides_do_not_hold_each_other_up():
    assert summary_after((9, 1, 9), replay={"samples_per_insert": None})["bottleneck"] is None


def test_lines_begin_once_a_resumed_run_steps(tmp_path, capsys):
    lines, resumed = Lines(tmp_path, "dqn"), summary_after((1, 1, 2))
    for summary in (resumed, resumed, resumed | {"env_steps": 1200}):
        lines.show(summary, [])
    assert re.findall(r"([\d,]+) steps ", capsys.readouterr().out) == ["1,200"]


def test_the_first_score_gets_a_line_at_once(tmp_path, capsys):
    lines, summary = Lines(tmp_path, "dqn"), summary_after((1, 1, 2))
    for steps, score in [(0, None), (100, None), (200, None), (300, 9.0), (400, 12.0)]:
        lines.show(summary | {"env_steps": steps, "score": score}, [])
    assert re.findall(r"([\d,]+) steps ", capsys.readouterr().out) == ["100", "300"]


def test_rates_leave_out_the_warm_up():
    line = formatting.one_line(summary_after((1, 1, 2), episodes=0))
    assert "1,000 steps (25%) | at most 0:30 left | 100 steps/s, 5 updates/s" in line
    assert "no episode has finished" in line


@pytest.mark.parametrize(("period", "source"), [(1000, "evaluation"), (None, "episode")])
def test_a_metric_that_has_no_value_yet_names_its_source(period, source):
    summary = summary_after((1, 1, 2), eval={"metric": "hits", "every_steps": period})
    assert formatting.facts(summary)["hits"] == f"none yet (no {source} has given it)"


def test_the_curve_fits_its_width():
    assert sparkline([0, 0, 7, 7, 3, 3], width=3) == "▁█▄"
    assert sparkline([]) == ""


@pytest.mark.slow
def test_a_terminal_gets_the_live_display():
    ours, theirs = pty.openpty()
    settings = QUICK | {"eval.every_steps": 500, "run_dir": "[red] run"}
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120", "PYTHONIOENCODING": "utf-8"}
    with subprocess.Popen(
        [*COMMAND, "train", "cartpole", *words(settings)], stdout=theirs, env=environment
    ):
        os.close(theirs)
        shown = b""
        try:
            while data := os.read(ours, 65536):
                shown += data
        except OSError:
            os.close(ours)
    text = re.sub(r"\x1b\[[\d;?]*\w", "", shown.decode())
    assert all(part in text for part in ("100%", "steps/s", "(best ", "█", "replay", "bottleneck"))
    assert text.rstrip().endswith("distrl eval '[red] run'")
    assert shown.rfind(b"\x1b[?25h") > shown.rfind(b"\x1b[?25l"), "the cursor stayed hidden"
