"""How many runs go at once, and what each gets of this machine."""

import os
from collections.abc import Callable
from dataclasses import dataclass

import torch

from distrl import machine
from distrl.errors import InputError, UserCodeError
from distrl.experiments.sweeps.grid import Job, Variant
from distrl.runtime.driver.starts import first_checkpoint
from distrl.runtime.plan import Plan, plan_for

DRIVER_BYTES = 400 * 2**20


@dataclass(frozen=True)
class Shares:
    slots: int
    cores: int
    gpus: list[str]

    def environment(self, slot: int) -> dict[str, str]:
        gpu = {"CUDA_VISIBLE_DEVICES": self.gpus[slot % len(self.gpus)]} if self.gpus else {}
        return {machine.CORES_VARIABLE: str(self.cores), **gpu}


def share_out(jobs: list[Job], wanted: int | None, say: Callable[[str], None]) -> Shares:
    """Raises `InputError` for a variant that could never start."""
    variants = list({job.variant.folder: job.variant for job in jobs}.values())
    cores = machine.cores()
    slots = min(len(jobs), wanted or max(1, cores // max(map(_cores_needed, variants))))
    if any(variant.config.env.exclusive for variant in variants):
        if (wanted or 1) > 1:
            raise InputError("env.exclusive allows one env, and so one run at a time. Drop --jobs.")
        slots = 1
    plans = [plan for variant in variants if (plan := _plan(variant, max(1, cores // slots)))]
    each = DRIVER_BYTES + max((plan.local_memory for plan in plans), default=0)
    if (fitting := max(1, machine.free_memory() // each)) < slots:
        size = machine.describe_bytes(each)
        say(f"A run needs about {size}, so memory allows {fitting} at once, and not {slots}.")
        slots = fitting
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = visible.split(",") if visible else list(map(str, range(torch.cuda.device_count())))
    names_a_gpu = any(":" in variant.config.learner.device for variant in variants)
    return Shares(slots, max(1, cores // slots), [] if names_a_gpu else gpus)


def _cores_needed(variant: Variant) -> int:
    config = variant.config
    if config.runtime == "inline" or config.cluster_address:
        return 1
    return 1 + (1 if config.actors.count == "auto" else config.actors.count)


def _plan(variant: Variant, cores: int) -> Plan | None:
    try:
        config = variant.config.model_copy(update={"run_dir": str(variant.folder)})
        plan = plan_for(config, cores=cores)
        first_checkpoint(plan)
    except UserCodeError:
        return None  # Its runs will fail with the traceback, and the others go on.
    except InputError as error:
        raise InputError(f"{' '.join([variant.source, *variant.overrides])}: {error}") from None
    return plan
