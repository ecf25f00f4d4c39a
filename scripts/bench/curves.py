"""Draws each run's own curve, where a report would sum the seeds up.

.venv/bin/python scripts/bench/curves.py runs/pong-* --plot docs/pong.png
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from distrl.config import yamltext
from distrl.storage.metrics import read_curve

STRETCH = 20_000
"""Training scores are averaged over this many steps."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--plot", type=Path, required=True)
    arguments = parser.parse_args()
    figure = Figure((6, 3.6), layout="constrained")
    axes = figure.subplots()
    for run in arguments.runs:
        seed = yamltext.read_file(run / "config.yaml").value["seed"]
        steps, scores = np.transpose(read_curve(run, "train/score"))
        stretches = [steps // STRETCH == one for one in np.unique(steps // STRETCH)]
        means = [(steps[one].mean(), scores[one].mean()) for one in stretches]
        (line,) = axes.plot(*np.transpose(means), label=f"seed {seed}")
        axes.plot(*np.transpose(read_curve(run, "eval/score")), "o", color=line.get_color())
    axes.set(xlabel="steps", ylabel="score", title="Lines: training. Dots: evaluations")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.25)
    axes.legend()
    figure.savefig(arguments.plot, dpi=110)


if __name__ == "__main__":
    main()
