"""Where a whole run's CPU time goes, in every process. Needs py-spy, and the right to attach it.

    .venv/bin/python scripts/bench/breakdown.py pong

Each thread's CPU time is measured first, undisturbed. That of a role's Python threads is then
shared out by py-spy's samples of their stacks.
"""

import argparse
import linecache
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

import psutil
from live import Live

PRODUCTS = "matrix products and convolutions"
PRODUCT_LINE = r"\bmm\(|matmul\(|conv2d\(|convolution_backward\(|\.linear\("
KINDS = {
    "the env": r"/(gymnasium|ale_py|Box2D)/",
    "Ray's calls": r"/ray/(actor|_private/(serialization|client_mode))",
    "the replay's code": r"/distrl/(replay/|roles/(loader|cache))",
    "the rest of the network, and the optimiser": r"/distrl/(networks|agents)/",
}
"""A sample that is not at a product is of the first kind that its stack matches."""
OTHER, NATIVE = "other Python", "native threads"
SAMPLED = ("learner", "actor", "evaluator")


def thread_seconds(processes: list[psutil.Process]) -> Counter[tuple[int, int]]:
    threads = ((process.pid, thread) for process in processes for thread in process.threads())
    return Counter({(pid, one.id): one.user_time + one.system_time for pid, one in threads})


def kind_of(stack: str) -> str:
    places = re.findall(r"\((\S+):(\d+)\)", stack)
    if any(re.search(PRODUCT_LINE, linecache.getline(file, int(line))) for file, line in places):
        return PRODUCTS
    return next((kind for kind, pattern in KINDS.items() if re.search(pattern, stack)), OTHER)


def samples(spy: str, pid: int, seconds: int, file: Path) -> dict[int, Counter[str]]:
    """The kinds of each thread's samples."""
    options = f"--nonblocking --full-filenames --threads --format raw -d {seconds} -p {pid}"
    subprocess.run([spy, "record", *options.split(), "-o", file], check=True, capture_output=True)
    by_thread: dict[int, Counter[str]] = defaultdict(Counter)
    for line in file.read_text().splitlines():
        stack, count = line.rsplit(" ", 1)
        if thread := re.match(r"thread \((\d+)\)", stack):
            by_thread[int(thread[1])][kind_of(stack)] += int(count)
    return by_thread


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", nargs="+", help="a preset or file, and overrides")
    parser.add_argument("--seconds", type=int, default=15)
    arguments = parser.parse_args()
    spy = shutil.which("py-spy", path=Path(sys.executable).parent) or shutil.which("py-spy")
    if spy is None:
        sys.exit("py-spy is missing. Install it: .venv/bin/pip install py-spy")
    cores: Counter[tuple[str, str]] = Counter()
    with tempfile.TemporaryDirectory() as folder:
        endless = "stop.steps=null", "stop.seconds=null", "stop.score=null"
        run = Live(Path(folder, "run"), *arguments.config, *endless)
        try:
            run.wait_for(lambda summary: summary.get("updates"))
            roles = {one["pid"]: one["role"] for one in run.watch(8)["processes"]}
            processes = [run.process, *run.process.children(recursive=True)]
            before = thread_seconds(processes)
            time.sleep(arguments.seconds)
            used = thread_seconds(processes) - before
            seen = {
                pid: samples(spy, pid, arguments.seconds, Path(folder, "stacks.txt"))
                for pid, role in roles.items()
                if role in SAMPLED
            }
        finally:
            run.end()
    for (pid, thread), seconds in used.items():
        kinds = seen[pid].get(thread, Counter([NATIVE])) if pid in seen else Counter(["all"])
        for kind, count in kinds.items():
            share = seconds / arguments.seconds * count / kinds.total()
            cores[roles.get(pid, "Ray's own"), kind] += share
    print("| process | work | cores |\n|---|---|---|")
    for (role, kind), share in sorted(cores.items()):
        print(f"| {role} | {kind} | {share:.2f} |")


if __name__ == "__main__":
    main()
