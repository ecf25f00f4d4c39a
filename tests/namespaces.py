"""A real Ray cluster whose nodes are network namespaces with no route out."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import psutil

from tests.support import wait_until

RAY = str(Path(sys.executable).with_name("ray"))
HEAD = "10.77.0.1"
ADDRESS = f"{HEAD}:6379"
UNSHARE = ["unshare", "--mount", "--pid", "--kill-child", "--mount-proc"]


def why_impossible():
    if os.geteuid():
        return "needs root, to make network namespaces"
    if not (shutil.which("ip") and shutil.which("unshare")):
        return "needs iproute2 and unshare"
    trial = ["unshare", "--net", "--mount", "--pid", "--fork", "--mount-proc"]
    if subprocess.run([*trial, "ip", "link", "add", "type", "veth"], check=False).returncode:
        return "this machine does not allow namespaces"
    return None


def ip(*words):
    subprocess.run(["ip", *words], check=True)


class Cluster:
    """Node 1 is the head, and holds the bridge. The others see neither `hidden` nor its files."""

    def __init__(self, hidden):
        self._hidden, self._name = hidden, f"distrl-{secrets.token_hex(4)}"
        self._cleanup, self._nodes = ExitStack(), {}
        self._scratch = Path(tempfile.mkdtemp(prefix="c", dir="/tmp"))
        self._cleanup.callback(shutil.rmtree, self._scratch, ignore_errors=True)
        (self._scratch / "ray").mkdir()
        # With this file in its HOME, a head does not ask cloud metadata addresses where it runs.
        (self._scratch / "ray_bootstrap_config.yaml").write_text("{}")
        self.environment = {
            name: value for name, value in os.environ.items() if "proxy" not in name.lower()
        } | {
            "HOME": str(self._scratch),
            "PATH": f"{Path(RAY).parent}{os.pathsep}{os.environ['PATH']}",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        }
        self.on_head = self._inside(1)

    def make_head(self):
        self._make_namespace(1)
        for words in (
            "link add bridge0 type bridge",
            f"address add {HEAD}/24 dev bridge0",
            "link set bridge0 up",
        ):
            ip("-n", self._namespace(1), *words.split())

    def start_head(self):
        self.make_head()
        self._start(1, ["--head", f"--temp-dir={self._scratch / 'ray'}"], [], {})
        self.wait_for(1)

    def add_node(self, *options, **variables):
        """Returns its number. Its address is `address(number)`."""
        number = max(self._nodes) + 1
        self._make_namespace(number)
        own, link = self._namespace(number), f"link{number}"
        head = ["-n", self._namespace(1), "link"]
        ip(*head, "add", link, "type", "veth", "peer", "name", "eth0", "netns", own)
        ip(*head, "set", link, "master", "bridge0", "up")
        ip("-n", own, "address", "add", f"{self.address(number)}/24", "dev", "eth0")
        ip("-n", own, "link", "set", "eth0", "up")
        hidden = [self._hidden, self._scratch / "ray"]
        self._start(number, [f"--address={ADDRESS}", *options], hidden, variables)
        return number

    def wait_for(self, *numbers):
        for number in numbers:
            log = self._scratch / f"{number}.log"

            def has_started(log=log, process=self._nodes[number]):
                assert process.poll() is None, log.read_text()
                return "Ray runtime started" in log.read_text()

            wait_until(has_started)

    def kill(self, number):
        self._nodes[number].kill()
        self._nodes[number].wait()

    def set_link(self, number, state):
        ip("-n", self._namespace(1), "link", "set", f"link{number}", state)

    def clear_job_folders(self):
        for folder in self._scratch.glob("ray/session_2*/runtime_resources/working_dir_files"):
            shutil.rmtree(folder)

    def state(self):
        """Ray's own view: the live processes that jobs made, and the CPUs that are in use."""
        program = (
            "import json, ray\n"
            f"ray.init({ADDRESS!r}, logging_level='CRITICAL')\n"
            "actors = ray._private.state.actors().values()\n"
            "live = [one['ActorClassName'] for one in actors if one['State'] != 'DEAD']\n"
            "used = ray.cluster_resources()['CPU'] - ray.available_resources().get('CPU', 0)\n"
            "print(json.dumps({'processes': live, 'cpus': used}))"
        )
        done = self.run(sys.executable, "-c", program)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def run(self, *command, **variables):
        return subprocess.run(
            [*self.on_head, *map(str, command)],
            env=self.environment | variables,
            capture_output=True,
            text=True,
            timeout=200,
        )

    def start_job(self, command, variables):
        """On the head, with its own process ids and its own /tmp/ray-JOB, which end with it."""
        (own := Path(f"/tmp/ray-{variables['SLURM_JOB_ID']}")).mkdir(exist_ok=True)
        script = f'mount -t tmpfs none {own} && "$@"'
        job = psutil.Popen(
            [*self.on_head, *UNSHARE, "sh", "-c", script, "sh", *map(str, command)],
            env=self.environment | variables,
        )
        self._cleanup.callback(lambda: job.poll() is None and job.kill())
        return job

    def close(self):
        self._cleanup.close()

    @staticmethod
    def address(number):
        return f"10.77.0.{number}"

    def _namespace(self, number):
        return f"{self._name}-{number}"

    def _inside(self, number):
        return ["ip", "netns", "exec", self._namespace(number)]

    def _make_namespace(self, number):
        ip("netns", "add", self._namespace(number))
        self._cleanup.callback(ip, "netns", "delete", self._namespace(number))
        ip("-n", self._namespace(number), "link", "set", "lo", "up")

    def _start(self, number, options, hidden, variables):
        """The node has its own process ids, so all its processes end with the first."""
        script = "".join(f"mount -t tmpfs none '{folder}' && " for folder in hidden) + '"$@"'
        ray = [RAY, "start", "--block", "--disable-usage-stats", "--num-cpus=1", *options]
        ray += [f"--node-ip-address={self.address(number)}", "--object-store-memory=100000000"]
        with (self._scratch / f"{number}.log").open("w") as log:
            self._nodes[number] = subprocess.Popen(
                [*self._inside(number), *UNSHARE, "sh", "-c", script, "sh", *ray],
                env=self.environment | {"PYTHONUNBUFFERED": "1"} | variables,
                stdout=log,
                stderr=log,
                cwd="/",
            )
        self._cleanup.callback(self.kill, number)
