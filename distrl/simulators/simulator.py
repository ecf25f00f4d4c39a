"""What all simulators share: from their decisions to Gymnasium's episodes."""

from typing import Any, NamedTuple

import gymnasium as gym

from distrl import seeds
from distrl.arrays import MASK
from distrl.envs.stepping.calls import NO_DECISION
from distrl.errors import InputError


class Moment(NamedTuple):
    """At which a simulator wants an action, or its episode is over."""

    observation: Any
    reward: Any = 0.0
    terminated: bool = False
    truncated: bool = False
    info: dict[str, Any] | None = None
    action_mask: Any = None

    @property
    def is_last(self) -> bool:
        return bool(self.terminated or self.truncated)


class Simulator(gym.Env[Any, Any]):
    """A reward that comes before the first decision is added to the first step's."""

    _first: Moment | None = None
    """Until the episode's first step."""
    _is_over = True
    _has_masks: bool | None = None

    def _begin(self, seed: int, options: dict[str, Any] | None) -> Moment:
        raise NotImplementedError

    def _go_on(self, action: Any) -> Moment:
        raise NotImplementedError

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._first = self._begin(
            seeds.draw_seed(self.np_random) if seed is None else seed, options
        )
        self._is_over = False
        info: dict[str, Any] = (
            {NO_DECISION: None} if self._first.is_last else self._info(self._first)
        )
        return self._first.observation, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        if self._is_over:
            raise InputError("the simulator has no episode under way. Call reset first.")
        first, self._first, self._is_over = self._first, None, True
        if first is not None and first.is_last:  # It needed no decision.
            now = first
        else:
            now = self._go_on(action)
            now = now._replace(reward=now.reward + first.reward) if first and first.reward else now
        self._is_over = now.is_last
        return now.observation, now.reward, now.terminated, now.truncated, self._info(now)

    def _info(self, now: Moment) -> dict[str, Any]:
        if not isinstance(now.info, dict | None):
            raise InputError(f"the simulator's info is {now.info!r:.60}. Give a dict.")
        info = dict(now.info or {}) | ({} if now.action_mask is None else {MASK: now.action_mask})
        if not now.is_last:
            if self._has_masks not in (None, MASK in info):
                raise InputError(
                    f"the simulator gave an {MASK} with some decisions and not with others. Give "
                    "it with all of them."
                )
            self._has_masks = MASK in info
        return info
