"""Opening a process's own envs."""

import contextlib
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
from distrl.envs.stepping.restarts import Restarter
from distrl.envs.stepping.steppers import SerialEnvs, Stepper
from distrl.envs.stepping.vectorized import VectorizedEnvs
from distrl.errors import UserCodeError
from distrl.watchdog import SECONDS_TO_MAKE, Watchdog

ONE_EACH = (
    "If a process can hold only one, set actors.envs_each=1 (with runtime=inline, also "
    "actors.count=1). If the machine can hold only one, set env.exclusive=true."
)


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

    def open(
        self,
        count: int,
        rng: np.random.Generator,
        *,
        actor_index: int = 0,
        must_end: bool = False,
        watchdog: Watchdog | None = None,
        singly: bool = False,
    ) -> EnvBatch:
        """With `singly` it does without the env's vector form, so that each takes its own seed."""
        watchdog = watchdog or Watchdog()
        restarter = Restarter(count, self.max_restarts, rng.spawn(1)[0])
        # An env that seeds a global stream as it is made would give every process the same.
        making_rng = rng.spawn(1)[0]

        def make_vector() -> Any:
            timing = watchdog.timing(count * SECONDS_TO_MAKE)
            with timing, confined(), seeds.global_streams(making_rng):
                return self.source.make_vector(count, must_end, actor_index)

        def make(index: int) -> Env:
            with watchdog.timing(SECONDS_TO_MAKE), seeds.global_streams(making_rng):
                env = self.source.make(actor_index, index, must_end=must_end)
                return Relabeler(env, self.hindsight) if self.hindsight else env

        stepper: Stepper
        is_plain = not (self.codec.mask_source or self.codec.actions.nest)
        needs_loop = singly or self.hindsight or not (is_plain or self.source.is_vector)
        if not needs_loop and (vector := make_vector()) is not None:
            stepper = VectorizedEnvs(vector, self.codec, watchdog, restarter, make_vector)
        else:
            with contextlib.ExitStack() as unless_all_are_made:
                envs = []
                for index in range(count):
                    try:
                        envs.append(make(index))
                    except UserCodeError as error:
                        advice = f"\nThis process already had an instance. {ONE_EACH}"
                        raise UserCodeError(f"{error}{advice if index else ''}") from None
                    unless_all_are_made.callback(envs[-1].close)
                unless_all_are_made.pop_all()
            stepper = SerialEnvs(envs, self.codec, watchdog, restarter, make)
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
        loop = SerialEnvs([env], self.codec, watchdog or Watchdog(), restarter, make)
        summed = self.source.settings.summed_info
        return EnvBatch(loop, self.codec, 1, rng, summed=summed, last_only=self.last_only)
