"""For trials of cluster launchers, which run in namespaces that have no route out."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path


def output(*command: object) -> str:
    return subprocess.check_output(list(map(str, command)), text=True).strip()


def wait_until(condition: Callable[[], object]) -> None:
    """Gives up with the end of each log in the current folder."""
    deadline = time.monotonic() + 400
    while not condition():
        if time.monotonic() > deadline:
            sys.exit("".join(one.read_text()[-3000:] for one in Path().glob("*.out")) + "it hangs")
        time.sleep(1)


def enter_namespaces() -> None:
    """Starts the script again in new namespaces. All its processes end with it."""
    if sys.argv[1:2] != ["--in-namespaces"]:
        unshare = "unshare", "--net", "--mount", "--pid", "--kill-child", "--mount-proc"
        reaper = "bash", "-c", '"$@"; exit', "bash"
        script, *words = sys.argv
        os.execvp("unshare", [*unshare, *reaper, sys.executable, script, "--in-namespaces", *words])
    del sys.argv[1]
    assert not output("ip", "address", "show", "up"), "these are not the script's own namespaces"


def quiet_home(folder: Path) -> dict[str, str]:
    """Makes a home folder, and returns the variables with which Ray sends no report from it."""
    folder.mkdir(exist_ok=True)
    # With this file in its HOME, a head does not ask cloud metadata addresses where it runs.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(folder),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    }
