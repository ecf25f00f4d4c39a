"""Starting a private Ray that listens on loopback only, sends nothing out and leaves nothing.

Left to itself, a Ray head listens on every interface and asks cloud metadata addresses where it
runs, even with usage statistics off. Import Ray only through `import_ray`, or after it.
"""

import contextlib
import functools
import ipaddress
import logging
import os
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from distrl import machine
from distrl.errors import InputError, RunError
from distrl.handlers import handlers_restored
from distrl.runtime import signals
from distrl.runtime.ray.launch import internals, reaper

_QUIET = {
    # Without this, Ray replaces a loopback address by the outward one.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
FOR_WORKERS = {
    # glibc would hand an update's tensors back to the kernel, and fault them in for the next.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**27),
    # Ray's own libraries would each start a thread for every core.
    "OPENBLAS_NUM_THREADS": "1",
    # A learner's thread that spins for its partner keeps that one from the core it shares.
    "GOMP_SPINCOUNT": "3000",
}
"""Also on a cluster."""
_THRIFTY = FOR_WORKERS | {
    # Nobody reads these, and at thousands of calls a second they cost.
    "RAY_task_events_report_interval_ms": "0",
    "RAY_enable_metrics_collection": "0",
    # A killed actor's env must not leave its children behind.
    "RAY_process_group_cleanup_enabled": "1",
    # Ray would lower its workers' priority, and any other busy process would starve them.
    "RAY_worker_niceness": "0",
}
_SHORT_PLAIN_PATH = re.compile(r"[\w/.-]{1,24}", re.ASCII)
"""Ray's socket paths are 81 bytes longer, and may not pass 107."""
LEAST_STORE_BYTES = 2**28
"""Where /dev/shm is smaller, as in Docker by default, Ray keeps the store in a file."""
_IN_USE = threading.Lock()


def import_ray() -> Any:
    disabled = logging.root.manager.disable
    logging.disable(logging.INFO)  # In a notebook, the import itself logs advice, and warns.
    try:
        with _environment(_QUIET | _THRIFTY), warnings.catch_warnings(action="ignore"):
            import ray
    finally:
        logging.disable(disabled)
    return ray


def is_running() -> bool:
    """Whether this process has a Ray that is not a run's own."""
    ray = sys.modules.get("ray")
    return ray is not None and ray.is_initialized() and not _IN_USE.locked()


def is_in_task() -> bool:
    """Whether this is one of that Ray's workers, as a trial of Ray Tune is."""
    return is_running() and sys.modules["ray"].get_runtime_context().get_task_id() is not None


def granted_cores() -> int | None:
    """Those that Ray has reserved for the task or trial in which this runs."""
    if not is_in_task():
        return None
    cpus = sys.modules["ray"].get_runtime_context().get_assigned_resources().get("CPU")
    return max(1, int(cpus)) if cpus else None


@contextmanager
def exclusive_use(ray: Any, is_private: bool) -> Iterator[None]:
    if not _IN_USE.acquire(blocking=False):
        raise InputError(
            "another run in this process has started Ray for itself. Use another process, call "
            "ray.init() before both, or set runtime=inline."
        )
    internals.allow_other_nodes(ray, not is_private)
    try:
        yield
    finally:
        _IN_USE.release()


@contextmanager
def private_ray(cpus: int, gpu: int | None, store_bytes: int) -> Iterator[Path]:
    """Runs Ray for the length of the block, and gives the folder of its logs.

    `gpu` is the number, as torch counts here, of the one GPU that it may use.
    """
    ray = import_ray()
    token = {"RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or _token()}
    with exclusive_use(ray, is_private=True), _environment(token), _scratch_folder() as scratch:
        try:
            _init(ray, scratch, cpus, gpu, store_bytes)
            yield scratch / "session_latest" / "logs"
        finally:
            with signals.blocked():
                processes = reaper.members(str(scratch))
                internals.shut_down(ray)
                reaper.clear(str(scratch), processes)


def _init(ray: Any, scratch: Path, cpus: int, gpu: int | None, store_bytes: int) -> None:
    if not ipaddress.ip_address(ray.util.get_node_ip_address()).is_loopback:
        raise RunError(
            f"Ray {ray.__version__} would listen beyond loopback here, so it is not started. "
            "Install Ray 2.61, or set runtime=inline."
        )
    # This file, in the HOME of Ray's processes, is what skips the metadata requests.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}")
    private = _QUIET | _THRIFTY | {"HOME": str(scratch), "RAY_TMPDIR": str(scratch)}
    if gpu is not None:
        private["CUDA_VISIBLE_DEVICES"] = visible_gpu(gpu)
    # Ray sets this to its own debugger, which would outlast the run.
    private["PYTHONBREAKPOINT"] = os.environ.get("PYTHONBREAKPOINT", "")
    # While Ray waits for its agents, cores are free to start several processes.
    private["RAY_worker_maximum_startup_concurrency"] = str(max(4, machine.cores()))
    private["PYTHONPATH"] = os.pathsep.join(str(Path(folder).absolute()) for folder in sys.path)
    # Ray's processes inherit the block, so a signal to the whole group reaches only the driver.
    with signals.blocked(), handlers_restored(), _environment(private):
        try:
            with warnings.catch_warnings(action="ignore"), internals.without_helpers(ray):
                ray.init(
                    address="local",
                    include_dashboard=False,
                    num_cpus=cpus,
                    num_gpus=int(gpu is not None),
                    object_store_memory=accepted_store_bytes(store_bytes),
                    log_to_driver=False,
                    logging_level=logging.CRITICAL,
                    _temp_dir=str(scratch),
                )
        except Exception as error:
            raise RunError(
                f"Ray did not start: {error}. runtime=inline runs without it."
            ) from error
    internals.silence(ray)


def accepted_store_bytes(wanted: int) -> int:
    """Ray refuses a store above 2 GiB on macOS, and may refuse one above the room in /dev/shm.

    It writes what does not fit in the store to disk.
    """
    room = 2**31 if sys.platform == "darwin" else int(0.9 * shutil.disk_usage("/dev/shm").free)
    return max(LEAST_STORE_BYTES, min(wanted, room))


def visible_gpu(number: int) -> str:
    """The value of CUDA_VISIBLE_DEVICES that shows only the GPU that torch calls so here."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[number] if visible else str(number)


@functools.cache
def _token() -> str:
    """Ray keeps a process's first token, so the user's own goes first: a cluster may come later."""
    with contextlib.suppress(OSError):
        file = Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or Path.home() / ".ray" / "auth_token")
        if token := file.read_text().strip():
            return token
    return secrets.token_hex(32)


@contextmanager
def _scratch_folder() -> Iterator[Path]:
    """A folder for Ray, with a process that clears up after it if the driver cannot."""
    usual = tempfile.gettempdir()
    scratch = tempfile.mkdtemp(
        prefix="distrl-", dir=usual if _SHORT_PLAIN_PATH.fullmatch(usual) else "/tmp"
    )
    with signals.blocked():
        watcher = subprocess.Popen(
            [sys.executable, "-P", reaper.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
    assert watcher.stdin is not None
    try:
        watcher.stdin.write(f"{scratch}\n".encode())
        watcher.stdin.flush()
        yield Path(scratch)
    finally:
        # A child that the user forked may hold the pipe open, so closing it is not enough.
        watcher.communicate(b"\n", timeout=30)


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
