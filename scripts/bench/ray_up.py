"""cluster/ray-up.yaml with Ray's local provider: `ray up` starts two nodes, which then train.

The file's start commands and token are used, but not its AWS settings or its Docker image.
It needs root, iproute2, rsync and an OpenSSH server. The nodes are namespaces that have no route
out, and end with this script.
"""

import json
import os
import subprocess
import tempfile
from pathlib import Path

from harness import HERE
from namespaces import enter_namespaces, output, quiet_home, wait_until
from ruamel.yaml import YAML

HEAD, WORKER = "10.79.0.1", "10.79.0.2"
NODE = """
mount --bind passwd /etc/passwd && mount -t tmpfs none /tmp && mount -t tmpfs none /run &&
mkdir /run/sshd && exec /usr/sbin/sshd -D -e -f /dev/null -h "$1" -o AuthorizedKeysFile="$1.pub" \
  -o StrictModes=no -o PidFile=none
"""
TRAIN = "distrl train cartpole ray_address=auto run_dir=runs/cartpole actors.count=2"
TRAIN += " stop.steps=20000"


def start_node(name: str, *options: str) -> subprocess.Popen:
    """An ssh server with a /tmp and a home of its own."""
    variables = quiet_home(home := Path(name).absolute())
    (home / ".bashrc").write_text("".join(f"export {k}='{v}'\n" for k, v in variables.items()))
    (home / "passwd").write_text(
        f"root::0:0::{home}:/bin/bash\nsshd:x:99:99::/run/sshd:/bin/false\n"
    )
    command = ["unshare", "--mount", *options, "sh", "-c", NODE, "sh", Path("key").absolute()]
    with (log := Path(f"{name}.out")).open("w") as file:
        server = subprocess.Popen(command, cwd=home, stderr=file)
    wait_until(lambda: "Server listening" in log.read_text())
    return server


def start_nodes() -> None:
    output("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", "key")
    start_node("head")
    worker = start_node("worker", "--net").pid
    output("ip", "link", "add", "eth0", "type", "veth", "peer", "name", "eth0", "netns", worker)
    for address, inside in (HEAD, ()), (WORKER, ("nsenter", f"--target={worker}", "--net")):
        for words in "link set lo up", f"address add {address}/24 dev eth0", "link set eth0 up":
            output(*inside, "ip", *words.split())


def write_config(file: Path) -> None:
    given = YAML(typ="safe").load(HERE.parent.parent / "cluster/ray-up.yaml")
    config = {key: given[key] for key in ("cluster_name", "auth_mode")}
    config["provider"] = {"type": "local", "head_ip": HEAD, "worker_ips": [WORKER]}
    config["auth"] = {"ssh_user": "root", "ssh_private_key": str(Path("key").absolute())}
    # The nodes are new, so nothing has to be stopped. Ray would find their address by a route out.
    for role, address in ("head", HEAD), ("worker", WORKER):
        start = given[key := f"{role}_start_ray_commands"][-1]
        config[key] = [f"{start} --node-ip-address={address} --object-store-memory=200000000"]
    file.write_text(json.dumps(config))


def has_worker(file: Path) -> bool:
    logs = output("ray", "exec", file, "cat /tmp/ray/session_latest/logs/monitor.*")
    Path("autoscaler.out").write_text(logs)
    return "Ray runtime started" in logs


def main() -> None:
    enter_namespaces()
    with tempfile.TemporaryDirectory(dir="/var/tmp", ignore_cleanup_errors=True) as folder:
        os.chdir(folder)
        os.environ.update(quiet_home(Path(folder)), RAY_TMPDIR=folder)
        # With the local provider, Ray 2.61's default autoscaler never sets a worker up.
        os.environ["RAY_UP_enable_autoscaler_v2"] = "0"  # noqa: SIM112
        start_nodes()
        write_config(file := Path("cluster.yaml"))
        output("ray", "up", file, "--yes", "--disable-usage-stats", "--no-config-cache")
        wait_until(lambda: has_worker(file))
        output("ray", "exec", file, f"{TRAIN} >/dev/null")
        output("ray", "rsync-down", file, "runs/cartpole", "runs/")
        print(log := Path("runs/cartpole/train.log").read_text())
        assert f"on {WORKER}" in log
        assert "finished after" in log


if __name__ == "__main__":
    main()
