"""Finding out whether two instances of an env disturb each other, and whether it can move."""

import contextlib
import dataclasses
import functools
import math
import time

import numpy as np

from distrl import seeds
from distrl.envs.recipe import EnvRecipe
from distrl.envs.source import Env
from distrl.envs.stepping.batch import EnvBatch
from distrl.envs.stepping.calls import Call
from distrl.envs.stepping.restarts import Restarter
from distrl.envs.stepping.serial import ONE_EACH, SerialEnvs
from distrl.envs.stepping.steppers import SingleEnvs
from distrl.errors import DistrlError, InputError
from distrl.watchdog import SECONDS_TO_MAKE, Watchdog

STEPS, SECONDS = 12, 0.5
STAYS = (
    "The env waits, but its instances take turns, since it fails or differs in a process of its "
    "own. To be faster, give it all that it needs through its module or env.kwargs."
)


def on_a_second(recipe: EnvRecipe, first: Env, watchdog: Watchdog) -> str | None:
    """Makes another env beside `first`, and says how either suffers from it, if one does."""
    if recipe.source.is_stock or recipe.source.is_vector:
        return None
    try:
        with watchdog.timing(SECONDS_TO_MAKE):
            pair = first, recipe.source.make(env_index=1)
    except DistrlError as error:
        cause = str(error).splitlines()[-1].rstrip(".")
        return f"a second instance of the env failed in one process ({cause:.200}). {ONE_EACH}"
    try:
        never = Restarter(2, 0, np.random.default_rng(0))
        if _are_disturbed(SerialEnvs(2, recipe.codec, watchdog, never, pair.__getitem__, pair)):
            return (
                "instances of the env in one process disturb each other: resetting one changes "
                f"what another does. {ONE_EACH}"
            )
    finally:
        with contextlib.suppress(Exception, SystemExit), watchdog.timing():
            pair[1].close()
    return None


def is_alike_in_a_child(recipe: EnvRecipe, own: Env, watchdog: Watchdog) -> bool:
    """False if it fails there, or if it repeats itself from a seed here and differs there."""
    rng = np.random.default_rng(0)
    here = recipe.around(own, rng, watchdog).singles
    try:
        first = _trace(here, STEPS, False, SECONDS / 2, index=0)
        trace = functools.partial(_trace, steps=len(first) - 1, is_beside=False, index=0)
        repeats = trace(here) == first
    except DistrlError:
        return True
    try:
        child = dataclasses.replace(recipe, in_processes=True).open(1, rng, watchdog=watchdog)
        with contextlib.closing(child):
            return not repeats or trace(child.singles) == first
    except DistrlError:
        return False


def require_apart(recipe: EnvRecipe, envs: EnvBatch) -> None:
    """Tries the children that training has opened anyway. It closes them if they fail."""
    is_in_doubt = recipe.in_processes and envs.count > 1 and not recipe.source.is_stock
    if is_in_doubt and _are_disturbed(envs.singles):
        envs.close()
        raise InputError(
            "instances of the env disturb each other even in separate processes: resetting one "
            "changes what another does. Give each its own server, port or files, by parameters "
            "named actor_index and env_index; or set env.exclusive=true."
        )


def _are_disturbed(envs: SingleEnvs) -> bool:
    """True if the second repeats itself from a seed, except while the first is reset meanwhile."""
    trace = functools.partial(_trace, envs)
    try:
        beside = trace(STEPS, True, SECONDS)
        steps = len(beside) - 1
        alone = trace(steps, False)
        if alone == beside or alone[0] != beside[0]:
            return False
        # The two may differ by chance, or by the episodes that came before.
        return all(
            (trace(steps, is_beside) == alone) != is_beside for is_beside in (False, True, False)
        )
    except DistrlError:  # An env that raises now and then can be trained on, and proves nothing.
        return False


def _trace(
    envs: SingleEnvs, steps: int, is_beside: bool, seconds: float = math.inf, index: int = 1
) -> list[bytes]:
    rng, others_rng = np.random.default_rng(0), np.random.default_rng(1)
    actions, deadline, seen = envs.codec.actions, time.monotonic() + seconds, list[bytes]()
    with seeds.global_streams(rng):
        call = Call(None, seeds.draw_seed(rng))
        while len(seen) <= steps and (len(seen) < 2 or time.monotonic() < deadline):
            if is_beside and seen:
                # To share a global random stream is harmless.
                with seeds.global_streams(others_rng):
                    envs.attempt(0, Call(None, seeds.draw_seed(others_rng)))
            now = envs.attempt(index, call)
            is_over, mask = now.terminated or now.truncated, now.mask
            shown = (*now.parts, np.array([now.reward, is_over]), np.array(mask, float))
            seen.append(b"".join(array.tobytes() for array in shown))
            action = actions.random(rng, 1, None if mask is None else mask[None])
            call = Call(None if is_over else actions.for_envs(action)[0])
    return seen
