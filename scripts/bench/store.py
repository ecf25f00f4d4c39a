"""A run at an S3 URL under faults, against moto's server on loopback.

Its driver is killed at random moments, and loses its local folder each time. Then the server is
frozen for a minute.
"""

import argparse
import json
import os
import random
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil
from harness import distrl

from distrl.storage.remote.bucket import Bucket

URL = "s3://runs/cartpole"
RUN = ["train", "cartpole", f"run_dir={URL}", "--resume", "checkpoint.every_seconds=2"]
RUN += ["replay.capacity=5e6", "stop.score=null", "actors.count=1", "eval.every_steps=null"]
UNDER_WAY = 512 + 16 * 3
"""The most steps that are counted and not yet in the replay: a rollout and the n-step windows."""


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline, "the run hangs"
        time.sleep(0.5)


def start_server() -> psutil.Popen:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = {"ACCESS_KEY_ID": "none", "SECRET_ACCESS_KEY": "none", "DEFAULT_REGION": "us-east-1"}
    settings |= {"EC2_METADATA_DISABLED": "true", "ENDPOINT_URL": f"http://127.0.0.1:{port}"}
    os.environ.update({f"AWS_{name}": value for name, value in settings.items()})
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    server = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    wait_until(server.net_connections)
    Bucket(URL)._system.mkdir("runs")
    return server


def start_driver() -> psutil.Popen:
    command = [sys.executable, "-m", "distrl", *RUN, "stop.steps=null"]
    return psutil.Popen(command, stdout=subprocess.DEVNULL)


def saved_steps() -> int:
    return json.loads(Bucket(URL).read("summary.json") or "{}").get("checkpoint_steps") or 0


def kill(driver: psutil.Popen, machine: Path) -> None:
    assert driver.poll() is None, "the run has ended by itself"
    driver.kill()
    driver.wait()
    shutil.rmtree(machine, ignore_errors=True)


def outage(server: psutil.Popen, seconds: float) -> int:
    """Returns the steps of the run, which is stopped once the server is back."""
    driver, before = start_driver(), saved_steps()
    wait_until(lambda: saved_steps() > before)
    file = Bucket(URL).local_folder("runs") / "summary.json"
    server.suspend()
    first = json.loads(file.read_text())
    time.sleep(seconds)
    last = json.loads(file.read_text())
    server.resume()
    print(f"{last['env_steps'] - first['env_steps']:,} steps while the server was frozen")
    driver.terminate()
    assert driver.wait(240) == 143
    return json.loads(file.read_text())["env_steps"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=10)
    parser.add_argument("--seconds", type=float, default=60, help="of the outage")
    arguments, rng = parser.parse_args(), random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = str(machine := Path(folder, "machine"))
        try:
            server, saved = start_server(), 0
            for number in range(arguments.kills):
                driver = start_driver()
                if number % 4 != 3:  # The others are killed as they start.
                    wait_until(lambda saved=saved: saved_steps() > saved)
                time.sleep(rng.uniform(0, 8))
                kill(driver, machine)
                before, saved = saved, saved_steps()
                assert saved >= before, f"it went back to {saved} from {before}"
                print(f"kill {number + 1}: the store holds {saved:,} steps", flush=True)
            steps = outage(server, arguments.seconds)
            shutil.rmtree(machine)
            distrl(*RUN, f"stop.steps={steps + 1000}")
            log = (Bucket(URL).local_folder("runs") / "train.log").read_text()
            assert f"going on from the checkpoint at {steps} steps" in log
            summary = distrl("status", URL, "--json")
            print(f"{summary['env_steps']:,} steps, {summary['replay_size']:,} in the replay")
            missing = summary["env_steps"] - summary["replay_size"]
            assert abs(missing) <= UNDER_WAY * (arguments.kills + 1)
        finally:
            for child in psutil.Process().children():
                child.kill()


if __name__ == "__main__":
    main()
