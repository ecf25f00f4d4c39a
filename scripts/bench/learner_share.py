"""The learner within a run on Ray against its bare update loop, in updates per second.

.venv/bin/python scripts/bench/learner_share.py naf env.id=Pendulum-v1
"""

import sys
import tempfile

from harness import HERE, compare, distrl, last_json

CONFIG = [*sys.argv[1:], "eval.every_steps=null", "stop.steps=null", "stop.score=null"]


def ours() -> float:
    with tempfile.TemporaryDirectory() as folder:
        distrl("train", *CONFIG, f"run_dir={folder}", "stop.seconds=12")
        return distrl("status", folder, "--json")["updates_per_second"]


if __name__ == "__main__":
    contenders = {
        "learner": ours,
        "bare loop": lambda: last_json(sys.executable, HERE / "learner.py", *CONFIG),
    }
    compare(contenders, "bare loop", "updates/s", rounds=3)
