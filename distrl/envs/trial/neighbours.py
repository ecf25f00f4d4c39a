"""Finding out whether two instances of an env can share a process."""

import contextlib
import math
import time

import numpy as np

from distrl import seeds
from distrl.arrays import MASK
from distrl.envs.recipe import ONE_EACH, EnvRecipe
from distrl.envs.source import Env
from distrl.errors import DistrlError
from distrl.watchdog import SECONDS_TO_MAKE, Watchdog

STEPS, SECONDS = 12, 0.5


def on_a_second(recipe: EnvRecipe, first: Env, watchdog: Watchdog) -> str | None:
    """Makes another env beside `first`, and says how either suffers from it, if one does."""
    if recipe.source.is_stock or recipe.source.is_vector:
        return None
    with contextlib.ExitStack() as cleanup:
        try:
            with watchdog.timing(SECONDS_TO_MAKE):
                second = recipe.source.make(env_index=1)
            cleanup.callback(_close, second, watchdog)
        except DistrlError as error:
            cause = str(error).splitlines()[-1].rstrip(".")
            return f"a second instance of the env failed in one process ({cause:.200}). {ONE_EACH}"
        # An env that raises now and then can be trained on, and proves nothing here.
        with contextlib.suppress(DistrlError):
            if _is_disturbed(recipe, second, first, watchdog):
                return (
                    "instances of the env in one process disturb each other: resetting one "
                    f"changes what another does. {ONE_EACH}"
                )
    return None


def _is_disturbed(recipe: EnvRecipe, env: Env, other: Env, watchdog: Watchdog) -> bool:
    """True if `env` repeats itself from a seed, except while `other` is reset between its steps."""

    def trace(player: Env, steps: int, is_beside: bool, seconds: float = math.inf) -> list[bytes]:
        rng, others_rng = np.random.default_rng(0), np.random.default_rng(1)
        envs, deadline = recipe.around(player, rng, watchdog), time.monotonic() + seconds
        with seeds.global_streams(rng):
            envs.reset()
            seen = [b"".join(frame.tobytes() for frame in envs.frames.values())]
            while len(seen) <= steps and (len(seen) < 2 or time.monotonic() < deadline):
                if is_beside:
                    # To share a global random stream is harmless.
                    with seeds.global_streams(others_rng):
                        recipe.around(other, others_rng, watchdog).reset()
                outcome = envs.step(recipe.codec.actions.random(rng, 1, envs.frames.get(MASK)))
                shown = (*envs.frames.values(), outcome.reward, envs.ended)
                seen.append(b"".join(array.tobytes() for array in shown))
        return seen

    beside = trace(env, STEPS, True, SECONDS)
    steps = len(beside) - 1
    alone = trace(other, steps, False)
    if alone == beside or alone[0] != beside[0]:
        return False
    # The two may differ by chance, by their index, or by the episodes that they have played.
    alone = trace(env, steps, False)
    return alone != beside and all(
        (trace(env, steps, is_beside) == alone) != is_beside for is_beside in (False, True, False)
    )


def _close(env: Env, watchdog: Watchdog) -> None:
    with contextlib.suppress(Exception, SystemExit), watchdog.timing():
        env.close()
