"""ε-greedy exploration, for agents with discrete actions."""

from typing import Annotated, Any, Literal, TypeAlias

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Discriminator, Tag

from distrl.agents.contract import Q_BEST, Q_TAKEN, Decision, Model
from distrl.arrays import MASK, Array, Observation
from distrl.config.values import Fraction, Linear, NonNegative, Section, at_most_one, value_at
from distrl.envs.codec import Bounds, Choices
from distrl.envs.records import Position


class Ladder(Section):
    """Ape-X's: env i of the run's N has ε = base^(1 + spread · i / (N − 1))."""

    base: Fraction = 0.4
    spread: NonNegative = 7.0


class Decay(Section):
    """ε is multiplied by `factor` for each step or episode of the run, down to `end`."""

    start: Fraction
    end: Fraction
    factor: Fraction
    per: Literal["step", "episode"] = "step"


def _read_word(value: Any) -> Any:
    return Ladder() if isinstance(value, str) and value.lower() == "ladder" else value


def _shape(value: Any) -> str:
    given = value.model_dump() if isinstance(value, Section) else value
    if not isinstance(given, dict):
        return "<number>"
    if "factor" in given:
        return "<decay>"
    return "<linear>" if given.keys() & Linear.model_fields.keys() else "<ladder>"


Epsilon: TypeAlias = Annotated[
    Annotated[Fraction, Tag("<number>")]
    | Annotated[Linear, Tag("<linear>")]
    | Annotated[Decay, Tag("<decay>")]
    | Annotated[Ladder, Tag("<ladder>")],
    Discriminator(_shape),
    BeforeValidator(_read_word),
    AfterValidator(at_most_one),
]


def epsilons(setting: float | Linear | Decay | Ladder, position: Position, envs: int) -> Array:
    """ε for each of an actor's envs."""
    if isinstance(setting, Ladder):
        rungs = (position.first_env + np.arange(envs)) / max(1, position.total_envs - 1)
        return np.power(setting.base, 1 + setting.spread * rungs)
    if isinstance(setting, Decay):
        count = position.env_steps if setting.per == "step" else position.episodes
        return np.full(envs, max(setting.end, setting.start * setting.factor**count))
    return np.full(envs, value_at(setting, position.env_steps))


class EpsilonGreedy:
    def __init__(
        self,
        model: Model,
        setting: float | Linear | Decay | Ladder,
        actions: Choices | Bounds,
        envs: int,
        rng: np.random.Generator,
    ) -> None:
        self._model, self._setting, self._actions, self._rng = model, setting, actions, rng
        self._rows = np.arange(envs)
        self.epsilon = np.zeros(envs)

    def follow(self, position: Position) -> None:
        self.epsilon = epsilons(self._setting, position, len(self._rows))

    def act(self, observation: Observation, first: Array) -> Decision:
        q = self._model.q_values(observation)
        greedy = q.argmax(axis=1)
        action = self.explore(greedy, observation.get(MASK))
        return Decision(action, {Q_TAKEN: q[self._rows, action], Q_BEST: q[self._rows, greedy]})

    def explore(self, greedy: Array, mask: Array | None) -> Array:
        explores = self._rng.random(len(greedy)) < self.epsilon
        if not explores.any():
            return greedy
        return np.where(explores, self._actions.random(self._rng, len(greedy), mask), greedy)
