"""Refusing a plan that this machine has no room for."""

from pathlib import Path

from distrl import machine
from distrl.config.entries import is_url
from distrl.errors import InputError, warn
from distrl.runtime.plan.specs import BYTES_PER_CHILD, BYTES_PER_PROCESS, Plan
from distrl.storage.filenames import CHECKPOINTS
from distrl.storage.files import cache_folder

USUAL_SIDE = 84
"""Pixels. Most tasks are learned from images of this size."""


def check_memory(plan: Plan) -> None:
    size, free = machine.describe_bytes, machine.free_memory()
    if plan.config.runtime == "ray":
        needed = plan.processes * BYTES_PER_PROCESS
        if needed > free:
            raise InputError(
                f"{plan.processes} processes need about {size(needed)} and {size(free)} is free. "
                "Lower actors.count, or set runtime=inline."
            )
        free -= needed
    if (needed := plan.children * BYTES_PER_CHILD) > free:
        raise InputError(
            f"the processes of {plan.children:,} envs need at least {size(needed)} and "
            f"{size(free)} is free. Lower actors.envs_total."
        )
    free -= needed
    if plan.dictionary_memory > free:
        raise InputError(
            f"the dictionaries need about {size(plan.dictionary_memory)} and {size(free)} is free. "
            "Lower agent.capacity or agent.key_size."
        )
    free -= plan.dictionary_memory
    if plan.replay_memory > free and plan.config.is_offline:
        raise InputError(
            f"the logs need about {size(plan.replay_memory)} more and {size(free)} is free. Use "
            "fewer rows or columns."
        )
    if plan.replay_memory > free:
        other = ", or set replay.storage=disk" if plan.config.replay.storage == "memory" else ""
        raise InputError(
            f"replay needs about {size(plan.replay_memory)} and {size(free)} is free. "
            f"Lower replay.capacity{other}.{_resize_hint(plan)}"
        )
    free -= plan.replay_memory
    if plan.cache_memory > free:
        raise InputError(
            f"the device cache needs about {size(plan.cache_memory)} and {size(free)} is free. "
            "Lower replay.capacity, or set learner.device_cache=auto."
        )
    free -= plan.cache_memory
    if plan.has_fixed_rounds and not plan.config.env.exclusive and plan.episode_memory > free:
        raise InputError(
            f"rounds of rollouts need about {size(plan.episode_memory)} and {size(free)} is free. "
            f"Shorten the rollouts, or lower actors.envs_total.{_resize_hint(plan)}"
        )
    # Episodes may end far short of their limit, so this is no reason to refuse.
    if plan.episode_memory > free:
        warn(
            "episodes are held in memory until they end. If they last "
            f"{plan.env.longest_episode:,} steps, they need up to {size(plan.episode_memory)}, and "
            f"{size(free)} is free. "
            f"Lower env.max_episode_steps or actors.envs_total.{_resize_hint(plan)}"
        )


def check_disk(plan: Plan) -> None:
    size, place = machine.describe_bytes, plan.config.run_dir
    run_dir = cache_folder() if is_url(place) else Path(place or "runs").expanduser()
    free_disk = machine.free_disk(run_dir)
    saved = sum(file.stat().st_size for file in run_dir.glob(f"{CHECKPOINTS}/*/*"))
    needed = plan.replay_disk + max(0, plan.checkpoint_bytes - saved)
    if needed > free_disk:
        raise InputError(
            f"replay and checkpoints need about {size(needed)} of disk and {size(free_disk)} is "
            "free. Lower replay.capacity, set checkpoint.replay=false, or put run_dir on a larger "
            f"disk.{_resize_hint(plan)}"
        )


def check_more_actors(count: int) -> None:
    size, needed, free = machine.describe_bytes, count * BYTES_PER_PROCESS, machine.free_memory()
    if needed > free:
        raise InputError(
            f"{count:,} more actors need about {size(needed)} and {size(free)} is free. "
            "Ask for fewer."
        )


def _resize_hint(plan: Plan) -> str:
    """A sentence, led by a space; empty unless the observations hold large images."""
    for part in plan.env.recipe.codec.parts:
        if part.kind == "image" and part.shape[1] * part.shape[2] > USUAL_SIDE**2:
            return (
                f" The images are {part.shape[1]}×{part.shape[2]}: "
                f"env.resize=[{USUAL_SIDE},{USUAL_SIDE}] makes them smaller."
            )
    return ""
