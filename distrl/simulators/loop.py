"""An env from a function that owns its loop, and calls back for each decision."""

import contextvars
import queue
import threading
from collections.abc import Callable
from typing import Any

import gymnasium as gym

from distrl.envs.catalog import parameters
from distrl.errors import InputError
from distrl.simulators.simulator import Moment, Simulator

MOST_REFUSALS = 1000
"""Calls of `decide` after a cut. A library may swallow a few exceptions while it winds down."""


def from_loop(
    function: Callable[..., Any],
    observation_space: gym.Space[Any],
    action_space: gym.Space[Any],
) -> gym.Env[Any, Any]:
    """An env that calls `function(decide, seed)` once for each episode.

    The function calls `action = decide(observation, reward=0.0, info=None, action_mask=None)` when
    it needs an action. It returns `(observation, reward)`, or the five values of `Env.step`.
    """
    if not callable(function):
        raise InputError(
            f"from_loop takes the function itself, and got {function!r:.60}. Do not call it."
        )
    return _Loop(function, observation_space, action_space)


class EpisodeCut(BaseException):
    """`decide` raises it to unwind the function. `except Exception` does not catch it."""


class _Loop(Simulator):
    def __init__(
        self, function: Callable[..., Any], observations: gym.Space[Any], actions: gym.Space[Any]
    ) -> None:
        self.observation_space, self.action_space = observations, actions
        self._function = function
        self._episode: _Episode | None = None

    def __call__(self) -> "_Loop":
        """Another like it, so that it can itself be what `env.id` names."""
        return _Loop(self._function, self.observation_space, self.action_space)

    def close(self) -> None:
        episode, self._episode = self._episode, None
        if episode is not None:
            episode.cut()

    def _begin(self, seed: int, options: dict[str, Any] | None) -> Moment:
        self.close()
        named = {"options": options} if "options" in parameters(self._function) else {}
        self._episode = _Episode(lambda decide: self._function(decide, seed, **named))
        return self._episode.next_moment()

    def _go_on(self, action: Any) -> Moment:
        assert self._episode is not None
        return self._episode.answer(action)


class _Episode:
    """The function on a thread of its own. Only one of the two threads ever runs."""

    def __init__(self, play: Callable[[Any], Any]) -> None:
        self._moments = queue.SimpleQueue[Moment | BaseException]()
        self._actions = queue.SimpleQueue[Any]()
        self._is_waiting, self._is_cut, self._refusals = False, False, 0
        threading.Thread(
            target=contextvars.copy_context().run, args=(self._run, play), daemon=True
        ).start()

    def next_moment(self) -> Moment:
        if isinstance(moment := self._moments.get(), BaseException):
            raise moment
        self._is_waiting = not moment.is_last
        return moment

    def answer(self, action: Any) -> Moment:
        self._is_waiting = False
        self._actions.put(action)
        return self.next_moment()

    def cut(self) -> None:
        """Waits until the function has unwound, unless it is stuck in a step."""
        self._is_cut = True
        if self._is_waiting:
            self.answer(None)
        else:
            self._actions.put(None)

    def _run(self, play: Callable[[Any], Any]) -> None:
        try:
            result = play(self._decide)
            self._moments.put(Moment(None, truncated=True) if self._is_cut else _last(result))
        except EpisodeCut:
            self._moments.put(Moment(None, truncated=True))
        except BaseException as error:
            self._moments.put(error)

    def _decide(
        self, observation: Any, reward: Any = 0.0, info: Any = None, action_mask: Any = None
    ) -> Any:
        if not self._is_cut:
            self._moments.put(Moment(observation, reward, False, False, info, action_mask))
            action = self._actions.get()
            if not self._is_cut:
                return action
        self._refusals += 1
        if self._refusals > MOST_REFUSALS:
            self._moments.put(
                InputError(
                    "the function of from_loop went on after its episode was cut. Let what decide "
                    "raises pass: write `except Exception:` in place of `except:`."
                )
            )
            threading.Event().wait()  # Nothing can end a thread.
        raise EpisodeCut


def _last(result: Any) -> Moment:
    if not isinstance(result, tuple) or len(result) not in (2, 5):
        raise InputError(
            f"the function of from_loop returned {result!r:.60}. Return (observation, reward), or "
            "(observation, reward, terminated, truncated, info)."
        )
    moment = Moment(*result) if len(result) == 5 else Moment(result[0], result[1], terminated=True)
    if not moment.is_last:
        raise InputError(
            "the function of from_loop returned with neither terminated nor truncated. Set one: "
            "truncated if time merely ran out."
        )
    return moment
