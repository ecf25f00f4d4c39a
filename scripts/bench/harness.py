"""What the benchmarks share: peers' environments, rounds taken in turn, and the table."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
PEERS_FOLDER = HERE.parent.parent / ".peers"
TORCH = "torch==2.13.0"
PEERS = {
    "sb3": [
        TORCH,
        "stable-baselines3==2.9.2",
        "cpprb",
        "ale-py==0.12.1",
        "opencv-python-headless",
        "gymnasium[box2d,mujoco]",
        "sbx-rl",
    ],
    "contrib": [TORCH, "sb3-contrib", "pettingzoo==1.28.0", "pygame-ce"],
    "openspiel": ["open_spiel==2.0.2"],
    "rllib": [TORCH, "ray[rllib]==2.61.0"],
    "rejax": ["rejax", "gymnax==0.0.9"],
}


def peer_python(name: str) -> Path:
    """The interpreter of a peer's own environment, which is made on first use."""
    venv = PEERS_FOLDER / name
    if not (venv / ".ready").exists():
        print(f"Making {venv}.", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", "--clear", venv], check=True)
        subprocess.run([venv / "bin/pip", "install", "-q", *PEERS[name]], check=True)
        (venv / ".ready").touch()
    return venv / "bin/python"


def last_json(*command: object, **options: Any) -> Any:
    """Runs a command, and reads its last line. The options are those of `subprocess.run`."""
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def isolated(*command: object) -> Any:
    """As `last_json`, for a peer that starts Ray: in a network namespace with only loopback."""
    if not (shutil.which("unshare") and shutil.which("ip")):
        sys.exit("This peer runs only in a network namespace, which needs unshare and iproute2.")
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        quiet = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
        quiet |= {"HOME": home, "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/"}
        unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
        script = 'ip link set lo up && exec "$@"'
        return last_json(*unshare, "sh", "-c", script, "sh", *command, env=os.environ | quiet)


def distrl(*arguments: object) -> Any:
    """Runs a distrl command, and returns its JSON if it was asked for any."""
    command = [sys.executable, "-m", "distrl", *map(str, arguments)]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return json.loads(output) if "--json" in arguments else None


def compare(
    contenders: dict[str, Callable[[], float]], baseline: str, unit: str, rounds: int
) -> None:
    """Measures each in turn, `rounds` times over, and prints medians with ranges.

    The baseline is the best of the contenders whose name starts with `baseline`.
    """
    results: dict[str, list[float]] = {name: [] for name in contenders}
    for number in range(rounds):
        for name, measure in contenders.items():
            results[name].append(measure())
            print(f"round {number + 1}: {name} {results[name][-1]:,.1f}", file=sys.stderr)
    medians = {name: statistics.median(values) for name, values in results.items()}
    base = max(median for name, median in medians.items() if name.startswith(baseline))
    print(f"| | {unit} | range | × {baseline} |\n|---|---|---|---|")
    for name, values in results.items():
        spread = f"{min(values):,.0f}–{max(values):,.0f}"
        print(f"| {name} | {medians[name]:,.0f} | {spread} | {medians[name] / base:.2f} |")
