"""Opening a process's own envs."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from distrl import seeds
from distrl.envs.confinement import confined
from distrl.envs.goals import Hindsight, Relabeler
from distrl.envs.source import Env, EnvSource
from distrl.envs.spaces.codec import Codec
from distrl.envs.stepping.batch import EnvBatch
from distrl.envs.stepping.children import ChildEnvs
from distrl.envs.stepping.restarts import Restarter
from distrl.envs.stepping.serial import SerialEnvs
from distrl.envs.stepping.steppers import SingleEnvs, Stepper
from distrl.envs.stepping.vectorized import VectorizedEnvs
from distrl.watchdog import SECONDS_TO_MAKE, Watchdog


@dataclass(frozen=True)
class EnvRecipe:
    """All that a process needs to make its own envs."""

    source: EnvSource
    codec: Codec
    max_restarts: int = 0
    """How often in a row an env that raises is made anew."""
    hindsight: Hindsight | None = None
    has_limit: bool = False
    """Whether the env declares a time limit."""
    step_seconds: float = 0.0
    recorded: tuple[str, ...] = ()
    """The keys of `info` that are stored with each step."""
    last_only: tuple[str, ...] = ()
    """Those that have a limit and are not summed."""
    waiting_seconds: float = 0.0
    """In a step, on average, if it spends much of its time waiting."""
    in_processes: bool = False
    """Whether each env has a child process."""
    in_lockstep: bool = False
    """Whether those all wait for each other, so that a seed repeats."""

    def open(
        self,
        count: int,
        rng: np.random.Generator,
        *,
        actor_index: int = 0,
        must_end: bool = False,
        watchdog: Watchdog | None = None,
        singly: bool = False,
        lazily: bool = False,
    ) -> EnvBatch:
        """With `singly` it does without the env's vector form, so that each takes its own seed.

        With `lazily`, such an env is made only when it is first reset.
        """
        watchdog = watchdog or Watchdog()
        restarter = Restarter(count, self.max_restarts, rng.spawn(1)[0])
        # An env that seeds a global stream as it is made would give every process the same.
        making_rng = rng.spawn(1)[0]

        def make_vector() -> Any:
            timing = watchdog.timing(count * SECONDS_TO_MAKE)
            with timing, confined(), seeds.global_streams(making_rng):
                return self.source.make_vector(count, must_end, actor_index)

        make = functools.partial(self._make, actor_index, must_end)

        def make_here(index: int) -> Env:
            with watchdog.timing(SECONDS_TO_MAKE), seeds.global_streams(making_rng):
                return make(index)

        stepper: Stepper
        shared = count, self.codec, watchdog, restarter
        is_plain = not (self.codec.mask_source or self.codec.actions.nest)
        needs_loop = singly or self.hindsight or not (is_plain or self.source.is_vector)
        if self.in_processes:
            timeout = self.source.settings.step_timeout_seconds
            stepper = ChildEnvs(
                *shared, make, timeout, in_lockstep=self.in_lockstep, sends_own=singly
            )
        elif not needs_loop and (vector := make_vector()) is not None:
            stepper = VectorizedEnvs(vector, self.codec, watchdog, restarter, make_vector)
        else:
            stepper = SerialEnvs(*shared, make_here)
        if isinstance(stepper, SingleEnvs) and not lazily:
            with contextlib.ExitStack() as unless_all_are_made:
                unless_all_are_made.callback(stepper.close)
                stepper.open(count)
                unless_all_are_made.pop_all()
        return EnvBatch(
            stepper,
            self.codec,
            count,
            rng,
            must_end,
            self.source.settings.summed_info,
            bool(self.hindsight),
            self.recorded,
            self.last_only,
        )

    def around(
        self,
        env: Env,
        rng: np.random.Generator,
        watchdog: Watchdog | None = None,
        remake: Callable[[], Env] | None = None,
    ) -> EnvBatch:
        """A batch of one env that is already made. Only `remake` replaces it if it raises."""
        restarter = Restarter(1, self.max_restarts if remake else 0, rng)
        make = (lambda _: remake()) if remake else (lambda _: env)
        loop = SerialEnvs(1, self.codec, watchdog or Watchdog(), restarter, make, (env,))
        summed = self.source.settings.summed_info
        return EnvBatch(loop, self.codec, 1, rng, summed=summed, last_only=self.last_only)

    def _make(self, actor_index: int, must_end: bool, index: int) -> Env:
        env = self.source.make(actor_index, index, must_end=must_end)
        return Relabeler(env, self.hindsight) if self.hindsight else env
