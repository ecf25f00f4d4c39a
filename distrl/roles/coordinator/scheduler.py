"""When weights are evaluated, and when they are kept as a numbered snapshot."""

import math
from typing import NamedTuple

from distrl.arrays import State
from distrl.roles.weights import Weights


class Due(NamedTuple):
    weights: Weights
    env_steps: int


class Scheduler:
    def __init__(
        self, evaluation_steps: int | None, snapshot_steps: int | None, skips: bool = True
    ) -> None:
        """Unless it `skips`, there is an evaluation for each multiple of the period."""
        self._skips, self._passed = skips, dict[int, Weights]()
        self.evaluation_steps, self._snapshot_steps = evaluation_steps, snapshot_steps
        self._evaluated_steps = 0
        self._evaluated_serial: int | None = None
        self._open: Due | None = None
        self.first: Weights | None = None
        """To be evaluated before any others."""
        self._numbered: dict[int, Weights] = {}

    def evaluation(self, weights: Weights, env_steps: int, is_last: bool) -> Due | None:
        """One in each period, and a last. No step, and no weights at the end, get two."""
        period, done = self.evaluation_steps, self._evaluated_steps
        if period is None or self._open is not None:
            return None
        if self.first is not None:
            self._open = Due(self.first, 0)
            return self._open
        if not self._skips and (multiple := (done // period + 1) * period) <= env_steps:
            self._open = Due(self._passed.get(multiple, weights), multiple)
            return self._open
        if is_last:
            is_due = env_steps > done and weights.serial != self._evaluated_serial
        else:
            is_due = env_steps // period > done // period
        self._open = Due(weights, env_steps) if is_due else None
        return self._open

    def close_evaluation(self, is_complete: bool) -> None:
        """One that was not completed is due again."""
        if self._open is not None and is_complete:
            self._evaluated_steps, self.first = self._open.env_steps, None
            self._evaluated_serial = self._open.weights.serial
            self._passed.pop(self._evaluated_steps, None)
        self._open = None

    def most_steps(self, answered_steps: int) -> float:
        """Training may be one period ahead of the evaluation that the driver waits for."""
        if self._skips or not (period := self.evaluation_steps):
            return math.inf
        return (answered_steps // period + 2) * period

    def stepped(self, before: int, after: int, weights: Weights, budget: float) -> None:
        if not self._skips and (period := self.evaluation_steps) and after < budget:
            multiples = range((before // period + 1) * period, after + 1, period)
            self._passed |= dict.fromkeys(multiples, weights)
        if (period := self._snapshot_steps) and after // period > before // period:
            self._numbered[after - after % period] = weights

    def take_numbered(self) -> dict[int, Weights]:
        numbered, self._numbered = self._numbered, {}
        return numbered

    def state_dict(self) -> State:
        return {"evaluated_steps": self._evaluated_steps, "exact_period": self._exact_period}

    def load_state_dict(self, state: State, env_steps: int) -> None:
        self._evaluated_steps = done = state["evaluated_steps"]
        # The weights of multiples that were passed under other settings are gone.
        if (period := self._exact_period) and period != state["exact_period"]:
            self._evaluated_steps = max(done, env_steps // period * period)

    @property
    def _exact_period(self) -> int | None:
        return None if self._skips else self.evaluation_steps
