"""Every use of Ray's private names.

Ray may drop any of them. Each function says what is lost then: some speed or quiet, but never the
limit to loopback.
"""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_HELPERS = ("start_monitor", "start_log_monitor", "start_api_server")


def _find(ray: Any, path: str) -> Any:
    """What a dotted path under `ray` names, or None."""
    return functools.reduce(lambda owner, name: getattr(owner, name, None), path.split("."), ray)


def allow_other_nodes(ray: Any, is_allowed: bool) -> None:
    """Ray reads this from a variable when it is imported, which may have been for another use.

    Without it, a private Ray that would not take a loopback address is refused.
    """
    if constants := _find(ray, "_private.ray_constants"):
        constants.ENABLE_RAY_CLUSTER = is_allowed


def silence(ray: Any) -> None:
    """The raylet's messages are printed whatever `log_to_driver` says. Without it, they show."""
    path = "_private.ray_logging.global_worker_stdstream_dispatcher.remove_handler"
    if remove := _find(ray, path):
        remove("ray_print_logs")


@contextmanager
def without_helpers(ray: Any) -> Iterator[None]:
    """Leaves out the autoscaler, the log forwarder, and the dashboard's head and metrics.

    A private Ray has no use for them, and no argument turns them off. Without this, they add
    seconds to the start.
    """

    def skip(node: Any, *arguments: Any, **options: Any) -> None:
        vars(node).setdefault("_webui_url", "")

    stand_ins: dict[str, Any] = {f"_private.node.Node.{name}": skip for name in _HELPERS}
    stand_ins["_private.utils.get_dashboard_dependency_error"] = ImportError
    with contextlib.ExitStack() as restore:
        for path, stand_in in stand_ins.items():
            if real := _find(ray, path):
                owner, _, name = path.rpartition(".")
                restore.callback(setattr, _find(ray, owner), name, real)
                setattr(_find(ray, owner), name, stand_in)
        yield


def shut_down(ray: Any) -> None:
    """Kills the processes at once. Without this, Ray waits 5 s for them to heed a SIGTERM."""
    if kill := _find(ray, "_private.worker._global_node.kill_all_processes"):
        ray._private.worker._global_node = None
    ray.shutdown()
    if kill:
        kill(check_alive=False, allow_graceful=False, wait=True)


def preferring(node: str) -> Any:
    """A strategy that takes another node if this one is full. Without it, the process waits."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy as Affinity

    spills = {"_spill_on_unavailable"} & set(inspect.signature(Affinity).parameters)
    options: dict[str, Any] = dict.fromkeys(spills, True)
    return Affinity(node, soft=True, **options)


def confirmed_address(ray: Any, address: str) -> str:
    """Raises if the head refuses the token. Without this, `ray.init` retries for minutes first."""
    resolve = _find(ray, "_private.services.canonicalize_bootstrap_address")
    found: str = resolve(address) if resolve and address == "auto" else address
    if found != "auto" and (client := _find(ray, "_raylet.GcsClient")):
        client(address=found)
    return found
