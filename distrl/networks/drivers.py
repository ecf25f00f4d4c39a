"""Why this build of torch does not suit the machine's NVIDIA driver, and which build would."""

import re
import shlex
import sys
from pathlib import Path

import torch

DRIVER_FILE = Path("/proc/driver/nvidia/version")
BUILDS = {13: (580, "cu130"), 12: (525, "cu126")}
"""By CUDA's major version, newest first: the oldest driver that runs it, and torch's build."""


def driver() -> int | None:
    """The major version, on a machine that has one."""
    found = DRIVER_FILE.exists() and re.search(r"\s(\d{3,})\.\d+", DRIVER_FILE.read_text())
    return int(found[1]) if found else None


def mismatch() -> str | None:
    """The cause as a clause, and the remedy. None if they suit each other, or there is no GPU."""
    if (have := driver()) is None:
        return None
    cuda, release = torch.version.cuda, torch.__version__.partition("+")[0]
    if cuda is None:
        cause = f"torch {torch.__version__} is a build without CUDA"
    elif have < (needed := BUILDS.get(int(cuda.partition(".")[0]), (0,))[0]):
        cause = f"torch's CUDA {cuda} needs NVIDIA's driver {needed}, and this one is {have}"
    else:
        return None
    for oldest, build in BUILDS.values():
        if have >= oldest:
            return (
                f"{cause}. To use the GPU, run `{shlex.quote(sys.executable)} -m pip install "
                f"torch=={release}+{build} --index-url https://download.pytorch.org/whl/{build}`"
            )
    return f"{cause}. To use the GPU, update the driver to {oldest} or later"
