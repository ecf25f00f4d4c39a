"""The files of cluster/, as far as they can be checked without Kubernetes, a cloud or Slurm."""

import json
import os
import re
import shutil
import signal
import subprocess
from importlib import metadata
from pathlib import Path

import jsonschema
import pytest
from ruamel.yaml import YAML

import distrl
from distrl.config import yamltext
from distrl.redaction import leaves
from distrl.registry import read_config
from distrl.storage import files
from tests import namespaces
from tests.support import QUICK, ROOT, TINY, wait_until, words

FOLDER = ROOT / "cluster"


def documents(file):
    return list(YAML(typ="safe").load_all(file))


def without_unknown_keys(schema):
    """Kubernetes drops a misspelt key in silence, and so would its schema."""
    if isinstance(schema, dict) and "properties" in schema:
        inner = {name: without_unknown_keys(one) for name, one in schema["properties"].items()}
        return schema | {"properties": inner, "additionalProperties": False}
    if isinstance(schema, dict) and "items" in schema:
        return schema | {"items": without_unknown_keys(schema["items"])}
    return schema


def test_each_slurm_step_asks_for_its_cpus_and_ray_up_logs_in_before_it_pulls():
    (step,) = re.findall(r"^ +srun .*", (ROOT / "cluster/slurm.sh").read_text(), re.MULTILINE)
    assert '--cpus-per-task="$SLURM_CPUS_PER_TASK"' in step
    cluster = yamltext.read_file(ROOT / "cluster/ray-up.yaml").value
    registry = cluster["docker"]["image"].partition("/")[0]
    assert cluster["initialization_commands"][0].endswith(f"--password-stdin {registry}")


def test_the_ray_up_file_fits_rays_schema():
    schema = metadata.distribution("ray").locate_file("ray/autoscaler/ray-schema.json")
    jsonschema.validate(documents(FOLDER / "ray-up.yaml")[0], json.loads(schema.read_text()))


def test_the_rayjob_fits_kuberays_schema():
    """The schema is KubeRay's, so without it the job must have the form that was last validated."""
    (job,) = documents(FOLDER / "rayjob.yaml")
    form = sorted((path, type(value).__name__) for path, value in leaves(job).items())
    if "RAYJOB_SCHEMA" not in os.environ:
        remedy = "Run this test with RAYJOB_SCHEMA=ray.io_rayjobs.yaml, and note the new checksum."
        assert files.checksum(repr(form).encode())[:12] == "d21e9ba48b4f", remedy
        return
    versions = documents(Path(os.environ["RAYJOB_SCHEMA"]))[0]["spec"]["versions"]
    schema = next(one["schema"]["openAPIV3Schema"] for one in versions if one["name"] == "v1")
    jsonschema.validate(documents(FOLDER / "rayjob.yaml")[0], without_unknown_keys(schema))


def test_deleting_the_job_leaves_the_volume_that_it_mounts():
    (job,), (claim,) = documents(FOLDER / "rayjob.yaml"), documents(FOLDER / "volume.yaml")
    (volume,) = job["spec"]["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]["volumes"]
    assert volume["persistentVolumeClaim"]["claimName"] == claim["metadata"]["name"]


def test_the_scripts_pass_shellcheck():
    if not shutil.which("shellcheck"):
        pytest.skip("needs shellcheck")
    scripts = [
        "cluster/slurm.sh",
        ".ci/run",
        "scripts/run",
        "scripts/test",
        "scripts/lock",
        "scripts/check-wheel",
        "scripts/check-floors",
    ]
    subprocess.run(["shellcheck", "--external-sources", *scripts], check=True, cwd=ROOT)


@pytest.mark.parametrize("name", ["rayjob.yaml", "ray-up.yaml", "slurm.sh"])
def test_the_settings_in_each_file_exist(name):
    settings = re.findall(r"(?<= )[a-z_.]+=[\w/]+(?=['\s])", (FOLDER / name).read_text())
    settings = [word for word in settings if "." in word or word.startswith(("run_", "ray_"))]
    assert read_config("atari", settings).run_dir.endswith("runs/atari")


@pytest.mark.slow
def test_the_slurm_script_saves_on_its_warning_and_resumes_when_requeued(tmp_path):
    """Ray and distrl are real. `scontrol` is a stand-in, for a job of one node."""
    if reason := namespaces.why_impossible():
        pytest.skip(reason)
    stand_ins = {
        "scontrol": f'[ "$1" = show ] && echo {namespaces.HEAD} || echo "$@" >>requeued',
    }
    for name, script in stand_ins.items():
        Path(name).write_text(f"#!/bin/sh\n{script}\n")
        Path(name).chmod(0o755)
    cluster = namespaces.Cluster(tmp_path)
    slurm = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "one", "SLURM_CPUS_PER_TASK": "2"}
    slurm["PATH"] = f"{tmp_path}{os.pathsep}{cluster.environment['PATH']}"
    settings = QUICK | {"runtime": "ray", "env.id": f"{TINY}:Counter", "run_dir": "run"}

    def job(steps):
        script = [FOLDER / "slurm.sh", "dqn", *words(settings | {"stop.steps": steps})]
        return cluster.start_job(script, slurm)

    try:
        cluster.make_head()
        first = job(None)
        wait_until(lambda: Path("run/summary.json").exists() or first.poll() is not None)
        wait_until(lambda: distrl.load_run("run").summary["updates"])
        first.children()[0].children()[0].send_signal(signal.SIGUSR1)
        assert first.wait(60) == 143
        assert Path("requeued").read_text() == "requeue 7\n"
        steps = distrl.load_run("run").summary["env_steps"]
        assert job(steps + 100).wait(120) == 0
    finally:
        cluster.close()
    assert f"going on from the checkpoint at {steps} steps" in Path("run/train.log").read_text()
    assert Path("requeued").read_text() == "requeue 7\n"
