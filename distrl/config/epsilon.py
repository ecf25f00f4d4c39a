"""The schedules of ε, for ε-greedy exploration."""

from typing import Annotated, Any, Literal, TypeAlias

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Discriminator, Tag

from distrl.arrays import Array
from distrl.config.values import (
    Fraction,
    Linear,
    NonNegative,
    Position,
    Section,
    at_most_one,
    value_at,
)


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


def epsilons(setting: float | Linear | Decay | Ladder, position: Position) -> Array | float:
    """ε for an actor's envs."""
    if isinstance(setting, Ladder):
        return np.power(setting.base, 1 + setting.spread * position.ranks)
    if isinstance(setting, Decay):
        count = position.env_steps if setting.per == "step" else position.episodes
        return max(setting.end, setting.start * setting.factor**count)
    return value_at(setting, position.env_steps)
