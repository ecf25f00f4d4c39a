"""Seconds from the command to the first update, beside the seconds that importing torch takes."""

import datetime
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from harness import compare, distrl


def seconds_to_learn(run: str, started: float) -> float:
    log = Path(run, "train.log").read_text().splitlines()
    begun = next(line[:23] for line in log if line.endswith("learning has begun"))
    return datetime.datetime.fromisoformat(begun).timestamp() - started


def first_update(runtime: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        settings = f"runtime={runtime}", f"run_dir={folder}", "eval.every_steps=null"
        started = time.time()
        distrl("train", "cartpole", *settings, "stop.steps=4000")
        return 1000 * seconds_to_learn(folder, started)


def import_torch() -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-c", "import os, torch; os._exit(0)"], check=True)
    return 1000 * (time.perf_counter() - started)


if __name__ == "__main__":
    contenders = {runtime: partial(first_update, runtime) for runtime in ("ray", "inline")}
    compare(contenders | {"import torch": import_torch}, "import torch", "ms", rounds=3)
