"""What this process may really use: container limits count, not only the hardware."""

import math
import os
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")
CORES_VARIABLE = "DISTRL_CORES"
"""A sweep tells each of its runs its share by this."""


def cores() -> int:
    """Cores within the affinity mask, the share of a sweep and every CPU quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [count or 1]
    if (share := os.environ.get(CORES_VARIABLE, "")).isdecimal():
        limits.append(max(1, int(share)))
    for group in _groups("cpu"):
        quota = _numbers(group / "cpu.max") or (
            _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        )
        if len(quota) == 2 and quota[0] > 0:
            limits.append(math.ceil(quota[0] / quota[1]))
    return min(limits)


def free_memory() -> int:
    """Bytes that can still be allocated, within every memory limit."""
    free = [psutil.virtual_memory().available]
    if (cap := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        free.append(cap - psutil.Process().memory_info().vms)
    for group in _groups("memory"):
        limit = _numbers(group / "memory.max") or _numbers(group / "memory.limit_in_bytes")
        used = _numbers(group / "memory.current") or _numbers(group / "memory.usage_in_bytes")
        if limit:
            free.append(limit[0] - sum(used) + _page_cache(group))
    return max(0, min(free))


def free_disk(path: Path) -> int:
    """Bytes free where `path` is or would be made."""
    existing = next(folder for folder in (path, *path.absolute().parents) if folder.exists())
    return psutil.disk_usage(str(existing)).free


def describe_bytes(count: float) -> str:
    for unit, size in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= size:
            return f"{count / size:,.{1 if count < 10 * size else 0}f} {unit}"
    return f"{count:.0f} bytes"


def _groups(controller: str) -> Iterator[Path]:
    """This process's cgroup folders, of version 1 or 2, and their ancestors."""
    for line in _read(MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (CGROUPS / controllers / folder for folder in (own, *own.parents))


def _page_cache(group: Path) -> int:
    """File pages count as used, but the kernel gives them back on demand."""
    stat = dict(line.split() for line in _read(group / "memory.stat").splitlines())
    return sum(
        int(stat.get(f"total_{name}", stat.get(name, 0)))
        for name in ("inactive_file", "active_file")
    )


def _numbers(file: Path) -> list[int]:
    """The integers in a file; none if it is missing or says that there is no limit."""
    words = _read(file).split()
    return [] if "max" in words else [int(word) for word in words]


def _read(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""
