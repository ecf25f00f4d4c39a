"""Ending the processes of a private Ray, also after the driver was killed.

Two of Ray's agents would outlive a killed driver by a minute, and so might an env's children. So
the driver runs this file as a process, which reads the path of Ray's scratch folder, and clears up
when its standard input closes. Ray's own processes name that folder on their command lines, and
nothing else does.
"""

import contextlib
import os
import select
import shutil
import signal
import sys
import time

import psutil

SECONDS_BETWEEN_LOOKS = 2.0


def members(scratch: str) -> set[psutil.Process]:
    """The processes of the Ray that lives in `scratch`, and all their descendants."""
    found = set()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process not in found and any(
                f"{scratch}/session_" in word for word in process.cmdline()
            ):
                found |= {process, *process.children(recursive=True)}
    return found


def clear(scratch: str, known: set[psutil.Process]) -> None:
    """Kills them, and those seen earlier, which may have lost their parents since."""
    while processes := {one for one in known | members(scratch) if _is_alive(one)}:
        for process in processes:
            with contextlib.suppress(OSError):  # If it leads a group, as the guard of an env does.
                os.killpg(process.pid, signal.SIGKILL)
            with contextlib.suppress(psutil.Error):
                process.kill()
        for _ in range(200):
            if not any(map(_is_alive, processes)):
                break
            time.sleep(0.01)
        else:
            break
    shutil.rmtree(scratch, ignore_errors=True)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def main() -> None:
    scratch = sys.stdin.readline().rstrip("\n")
    known: set[psutil.Process] = set()
    while scratch and not select.select([sys.stdin], [], [], SECONDS_BETWEEN_LOOKS)[0]:
        known = set(filter(_is_alive, known)) | members(scratch)
    if scratch:
        clear(scratch, known)


if __name__ == "__main__":
    main()
