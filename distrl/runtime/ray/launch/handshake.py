"""Finding out in seconds whether an address is a Ray cluster that takes our token.

`ray.init` would try a wrong one for minutes, and cannot be interrupted. So this file is run as a
process of its own, which asks once.
"""

import os
import socket
import subprocess
import sys

from distrl.errors import InputError
from distrl.runtime.ray.launch import internals

SECONDS_TO_CONNECT = 5
SECONDS_TO_ASK = 60
ADDRESS_HINT = "Give the head's HOST:PORT as `ray start --head` printed it; by default, port 6379."


def confirmed(address: str) -> str:
    """The head's HOST:PORT, also for `auto`."""
    if address != "auto":
        _require_listener(address)
    waits = ("RAY_py_gcs_connect_timeout_s", "RAY_gcs_rpc_server_connect_timeout_s")
    try:
        answer = subprocess.run(
            [sys.executable, "-P", __file__, address],
            env=os.environ | dict.fromkeys(waits, "2"),
            capture_output=True,
            text=True,
            timeout=SECONDS_TO_ASK,
        ).stdout.split()[-2:]
    except subprocess.TimeoutExpired:
        answer = []
    match answer:
        case ["joinable", found]:
            return found
        case ["refused", "AuthenticationError"]:
            raise InputError(
                f"the cluster at {address} wants a token that this process does not have. Put the "
                "cluster's in RAY_AUTH_TOKEN, or in ~/.ray/auth_token."
            )
    if address == "auto":
        raise InputError(f"this machine is not a node of a running Ray cluster. {ADDRESS_HINT}")
    raise InputError(f"what answers at {address} is not the head of a Ray cluster. {ADDRESS_HINT}")


def _require_listener(address: str) -> None:
    if "://" in address:
        raise InputError(
            f"the Ray address {address} is a URL. From outside the cluster, use `ray job submit`. "
            f"On one of its nodes, set ray_address. {ADDRESS_HINT}"
        )
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65_535:
        raise InputError(f"the Ray address {address} has no host or no port. {ADDRESS_HINT}")
    try:
        socket.create_connection((host.strip("[]"), int(port)), SECONDS_TO_CONNECT).close()
    except OSError as error:
        raise InputError(
            f"no Ray cluster answers at {address} ({error.strerror or error}). {ADDRESS_HINT} "
            "ray_address=local trains on this machine alone."
        ) from None


def _ask(address: str) -> None:
    import ray

    try:
        found = internals.confirmed_address(ray, address)
    except Exception as error:
        print("refused", type(error).__name__)
    else:
        print("joinable", found)


if __name__ == "__main__":
    _ask(sys.argv[1])
