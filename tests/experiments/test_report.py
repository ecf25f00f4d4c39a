import csv
import itertools
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

import distrl
from distrl.experiments.reports.curves import Line, aligned, limits
from distrl.experiments.reports.groups import find_runs, grouped
from distrl.experiments.reports.report import write_report
from distrl.experiments.reports.statistics import differs, interquartile_mean, interval
from tests.runtime.test_callbacks import EVALUATED, SHOP
from tests.support import TINY, distrl_in_process

DOORS = {"env.id": f"{TINY}:three_doors", "stop.steps": 200, "eval.every_steps": 64}


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.links, self.texts = set(), [], []
        self.feed(Path(file).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.texts.append(text)


def table(file="report.csv"):
    return list(csv.DictReader(Path(file).read_text().splitlines()))


@pytest.mark.parametrize(
    ("scores", "expected"),
    [([1, 2, 9], 4), ([100, 1, 3, 2], 2.5), ([0, 10, 20, 60, 1000], 30), ([*range(7), 99], 3.5)],
)
def test_the_interquartile_mean_drops_whole_seeds(scores, expected):
    assert interquartile_mean(np.array(scores)) == expected


def test_the_interval_is_that_of_all_3125_resamples_of_five_seeds():
    scores = [0, 10, 20, 60, 1000]
    means = sorted(sum(sorted(draw)[1:4]) / 3 for draw in itertools.product(scores, repeat=5))
    assert (means[78], means[-79]) == pytest.approx((10 / 3, 2060 / 3))
    assert interval(np.array(scores)) == pytest.approx((10 / 3, 2060 / 3))
    assert interval(np.array(scores[:4])) is None
    low, high = interval(np.outer(scores, [1, 3]))
    assert (low[1], high[1]) == pytest.approx((10, 2060))


def test_seeds_are_summed_up_as_far_as_all_go_and_a_solved_one_keeps_its_score():
    def lines(is_solved):
        short = Line(np.array([0, 10]), np.array([0, 9]), is_solved)
        return [short, Line(np.array([5, 25]), np.array([1, 5]), False)]

    grid, scores = aligned(lines(is_solved=False))
    assert (grid[[0, -1]].tolist(), scores[:, -1].tolist()) == ([5, 10], [9, 2])
    grid, scores = aligned(lines(is_solved=True))
    assert (grid[-1], scores[:, -1].tolist()) == (25, [9, 5])


def test_runs_are_grouped_by_the_settings_in_which_they_differ(train):
    runs = [
        train(DOORS | {"replay.alpha": alpha, "seed": seed, "checkpoint.keep": 1 + seed})
        for alpha, seeds in ((0, 5), (0.6, 2))
        for seed in range(seeds)
    ]
    written = write_report(["runs", str(runs[0].path)], Path("report.html"))
    assert [file.name for file in written] == [
        *("report.html", "report.csv", "report-steps.png", "report-time.png", "report-roles.png")
    ]
    assert all(file.read_bytes().startswith(b"\x89PNG") for file in written[2:])
    rows = {Path(row["run"]).name: row for row in table()}
    assert len(table()) == 7
    for run, alpha in zip(runs, [0.0] * 5 + [0.6] * 2, strict=True):
        row = rows[run.path.name]
        assert (row["group"], row["replay.alpha"]) == (f"replay.alpha={alpha}", str(alpha))
        assert float(row["final_score"]) == run.summary["score"]
        assert bool(row["group_final_low"]) == (alpha == 0)
    page = Page("report.html")
    assert [link[:22] for link in page.links] == ["data:image/png;base64,"] * 4
    assert {"learner.batch_size", "replay.alpha=0.6"} <= set(page.texts)


def test_all_five_agents_share_a_report_also_before_any_score(train):
    for preset in ("dqn", "mfec", "nec", "reinforce"):
        train(DOORS, None, preset)
    train({"env.id": "Pendulum-v1", "stop.steps": 8}, None, "naf")
    assert [group.label for group in grouped(find_runs(["runs"]))] == [
        f"env.id={'Pendulum-v1' if name == 'naf' else 'tiny.py:three_doors'}, agent.name={name}"
        for name in ("dqn", "mfec", "naf", "nec", "reinforce")
    ]
    write_report(["runs"], Path("report.html"))
    assert [row["final_score"] == "" for row in table()] == [False] * 4 + [True]


def test_a_lead_is_beyond_the_noise_where_welchs_test_says_so():
    """With three seeds of deviation 1 each, the critical lead is 2.776 × √(2/3) = 2.267."""
    seeds = np.array([-1.0, 0, 1])
    assert [differs(seeds + lead, seeds) for lead in (2.2, 2.3, -9)] == [False, True, False]


def test_one_diverged_run_does_not_flatten_the_axis():
    sound = [np.array([10.0, 20]), np.array([5.0, 15])]
    assert limits(sound, [], 1) is None
    assert limits([*sound, np.array([10, 5000])], [], 1) is None
    assert limits([*sound, np.array([10, 5000])], [], -1) == (3.5, 21.5)
    assert limits([*sound, np.array([10, -1e9])], [25], 1) == (3, 27)


def test_the_winner_has_the_lowest_cost_and_the_report_names_its_policy(train):
    settings = SHOP | EVALUATED | {"eval.metric": "price", "eval.mode": "min", "stop.steps": 200}
    for price, seed in itertools.product((7, 2, 4), (0, 1)):
        train(settings | {"env.kwargs.price": price, "seed": seed, "run_dir": f"r/{price}-{seed}"})
    options = "--out", "a.html", "--baseline", "<b>rule=-3.5", "--metric"
    assert distrl_in_process("report", "r", *options, "stats/one").returncode == 0
    texts = Page("a.html").texts
    assert [row["final_score"] for row in table("a.csv")][::2] == ["2.0", "4.0", "7.0"]
    assert {"1 (winner)", "final price", "final eval/stats/one", "r/2-0/best.safetensors"} <= set(
        texts
    )
    assert any("by 2, which is beyond the noise" in text for text in texts)
    assert any("They differ in the env's kwargs" in text for text in texts)
    assert "Did you mean eval/price?" in distrl_in_process("report", "r", *options, "prise").stderr
    assert (
        distrl_in_process("report", "r", "--out", "a.html", "--baseline", "x=1,5").returncode == 2
    )


def test_a_verdict_says_when_the_evaluations_were_not_alike(train):
    for epsilon in (0, 0.5):
        train(SHOP | EVALUATED | {"eval.epsilon": epsilon, "run_dir": f"r/{epsilon}"})
    assert distrl_in_process("report", "r", "--out", "a.html").returncode == 0
    assert any("They differ in eval.epsilon" in text for text in Page("a.html").texts)


def test_users_text_stays_text(train):
    texts = ["<script>alert(1)</script>", "=HYPERLINK(1)", r"$\oops$ 迷路", "a\x1b[2J\nb"]
    for number, text in enumerate(texts):
        settings = {"env.id": f"{TINY}:Faulty", "env.kwargs.fault": text, "stop.steps": 100}
        train(settings | {"run_dir": f"@<b>/{number}"})
    write_report(["@<b>"], Path("<i>.html"))
    page = Page("<i>.html")
    assert not page.tags & {"script", "b", "i"}
    assert any(texts[0] in text for text in page.texts)
    cells = [cell for row in table("<i>.csv") for cell in row.values()]
    assert "'@<b>/0" in cells
    assert all(cell.isprintable() and not cell.startswith(("=", "@")) for cell in cells)


def test_bad_input_is_named(train):
    run = train(DOORS)
    for places, page, cause in ((["no"], "a.html", "holds no run"), (["runs"], "a.csv", "End it")):
        with pytest.raises(distrl.InputError, match=cause):
            write_report(places, Path(page))
    shutil.rmtree(run.path / "metrics")
    with pytest.raises(distrl.InputError, match="metrics is missing or damaged"):
        write_report(["runs"], Path("a.html"))
