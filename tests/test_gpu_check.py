"""scripts/gpu-check, from a checkout that is not installed."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.slow


def gpu_check(*arguments, without=()):
    """In a Python that has all the packages of this one, but for distrl and those named."""
    shutil.copytree(ROOT, "checkout", ignore=shutil.ignore_patterns(".*", "runs", "fixtures"))
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "own"], check=True)
    packages = next(Path("own/lib").glob("*/site-packages"))
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if "distrl" not in package.name and package.name not in without:
            (packages / package.name).symlink_to(package)
    variables = os.environ | {"PYTHON": str(Path("own/bin/python").absolute()), "PYTHONPATH": ""}
    command = ["checkout/scripts/gpu-check", "--device", "cpu", "--quick", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, env=variables)
    return done, [line.split(" | ")[1] for line in done.stdout.splitlines()[2:]]


def test_both_parts_pass_on_a_cpu():
    done, results = gpu_check()
    assert done.returncode == 0, done.stdout + done.stderr
    assert len(results) == 18
    assert results[-1].startswith("it scores ")


def test_the_first_part_needs_few_packages_and_a_failure_does_not_stop_the_rest():
    lacking = "ray", "pytest", "hypothesis", "faiss", "cv2", "typer", "tensorboard", "ale_py"
    done, results = gpu_check(without=lacking)
    assert [one.startswith("FAILED") for one in results] == [False] * 15 + [True] * 3, done.stdout
    assert done.returncode == 1
