"""Choosing the devices and the learner's threads."""

from distrl.agents.builder import Footprint
from distrl.config.settings import Config
from distrl.errors import InputError
from distrl.networks import devices
from distrl.runtime.plan.specs import Hardware

MOST_THREADS = 8
GPU_BYTES_PER_ACTOR = 700 * 2**20
"""Mostly CUDA's context."""


def require_named_devices(config: Config, hardware: Hardware) -> None:
    """It is quick, so it goes before the env is made."""
    names = {"learner.device": config.learner.device, "actors.device": config.actors.device}
    for setting, name in names.items():
        if hardware.is_cluster and ":" in name:
            raise InputError(
                f"{setting} is {name}, but on a cluster Ray picks the GPU. Set it to cuda."
            )
        if (
            name.startswith("cuda")
            and not hardware.is_cluster
            and (why := devices.why_missing(name))
        ):
            other = "auto" if setting == "learner.device" else "cpu"
            raise InputError(
                f"{setting} is {name}, and {why}. "
                f"Set {setting}={other}, or install a CUDA build on a machine with a GPU."
            )


def learner_device(config: Config, hardware: Hardware, footprint: Footprint) -> tuple[str, str]:
    """The device, and a clause that says why."""
    settings, work = config.learner, footprint.multiplications * config.learner.batch_size
    if not footprint.multiplications:
        device, why = "cpu", f"{config.agent.name} has no learned layer"
    elif settings.device != "auto":
        device, why = settings.device, f"learner.device is {settings.device}"
    elif settings.cuda_graph is True and (hardware.gpus or hardware.is_cluster):
        device, why = "cuda", "learner.cuda_graph is true"
    elif not hardware.gpus:
        device, why = (
            "cpu",
            "the cluster has no GPU" if hardware.is_cluster else "torch finds no GPU",
        )
    elif work >= devices.LARGE_UPDATE:
        device, why = "cuda", "the network is large enough to gain"
    else:
        device, why = "cpu", "the network is too small to gain from the GPU"
    return device, why


def learner_threads(
    config: Config, hardware: Hardware, actors: int, footprint: Footprint, device: str
) -> int:
    if config.learner.threads != "auto":
        return config.learner.threads
    is_small = footprint.multiplications * config.learner.batch_size < 5 * devices.LARGE_UPDATE
    # On a cluster, no node may have the cores that all of them have.
    if is_small or device != "cpu" or hardware.is_cluster:
        return 1
    spare = hardware.cores - (actors if config.runtime == "ray" else 0)
    # The actors mostly wait for a network this large, so it takes a second core even from them.
    return min(MOST_THREADS, hardware.cores, max(2, spare))
