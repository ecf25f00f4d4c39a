"""Choosing the devices and the learner's threads."""

import math

import torch

from distrl import machine
from distrl.agent.model import Footprint
from distrl.config.settings import Config
from distrl.errors import InputError
from distrl.networks import devices, drivers
from distrl.roles.learner.placement import UPDATE_BYTES, cache_room
from distrl.runtime.plan.specs import Hardware, Plan

MOST_THREADS = 8
GPU_BYTES_PER_ACTOR = 700 * 2**20
"""Mostly CUDA's context."""


def this_machine(config: Config, cores: int | None) -> Hardware:
    gpus, is_cluster = torch.cuda.device_count(), bool(config.cluster_address)
    shared = config.learner.device if config.learner.device.startswith("cuda") else "cuda"
    is_shared = gpus and config.actors.device == "cuda" and not is_cluster
    gpu_bytes = devices.total_memory(shared) if is_shared else None
    return Hardware(cores or machine.cores(), gpus, is_cluster, gpu_bytes)


def actors_on_gpu(plan: Plan) -> float:
    """The most that fit beside the learner, the evaluator and, if it can fit at all, the cache."""
    learner, total = plan.learner, plan.hardware.gpu_bytes
    if not (total and learner.actors_bytes):
        return math.inf
    free = total - GPU_BYTES_PER_ACTOR  # The learner has a context too.
    cache = learner.cache.nbytes if learner.cache and learner.settings.device_cache else 0
    share = min(free, learner.settings.gpu_fraction * total)
    cache = cache if cache <= cache_room(free, share, 2 * GPU_BYTES_PER_ACTOR) else 0
    return (free - UPDATE_BYTES - cache) // GPU_BYTES_PER_ACTOR - 1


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
                f"{setting} is {name}, and {why}. Set {setting}={other} to do without it."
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
    elif hardware.is_cluster and not hardware.gpus:
        device, why = "cpu", "the cluster has no GPU"
    elif not hardware.gpus:
        missed = drivers.mismatch() if work >= devices.LARGE_UPDATE else None
        device, why = "cpu", missed or "torch finds no GPU"
    elif work >= devices.LARGE_UPDATE:
        device, why = "cuda", "the network is large enough to gain"
    else:
        device, why = "cpu", "the network is too small to gain from the GPU"
    return device, why


def cpu_threads(config: Config, hardware: Hardware, actors: int, footprint: Footprint) -> int:
    """Those of a learner that works on the CPU."""
    if config.learner.threads != "auto":
        return config.learner.threads
    is_small = footprint.multiplications * config.learner.batch_size < 5 * devices.LARGE_UPDATE
    # On a cluster, no node may have the cores that all of them have.
    if is_small or hardware.is_cluster:
        return 1
    spare = hardware.cores - (actors if config.runtime == "ray" else 0)
    # The actors mostly wait for a network this large, so it takes a second core even from them.
    return min(MOST_THREADS, hardware.cores, max(2, spare))
