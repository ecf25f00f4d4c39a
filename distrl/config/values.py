"""The kinds of value that settings take, and the base of every group of settings."""

import types
from typing import (
    Annotated,
    Any,
    ClassVar,
    Literal,
    NamedTuple,
    TypeAlias,
    Union,
    get_args,
    get_origin,
)

import numpy as np
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    model_validator,
)

from distrl.arrays import Array


class Section(BaseModel):
    """A group of settings. A field's docstring is its documentation."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        ser_json_inf_nan="constants",
        use_attribute_docstrings=True,
    )

    alternatives: ClassVar[tuple[str, ...]] = ()
    """Settings that do one job: giving one turns off the others that a config inherited."""
    fixed: ClassVar[tuple[str, ...]] = ()
    """Settings that give saved state its meaning, and so cannot change when a run is resumed."""

    @model_validator(mode="before")
    @classmethod
    def _read_words(cls, given: Any) -> Any:
        """Reads `Adam` as `adam`, and `None` as `null`, where the setting takes that word."""
        if not isinstance(given, dict):
            return given
        values = dict(given)
        for name, value in given.items():
            if isinstance(value, str) and name in cls.model_fields:
                options = options_of(cls.model_fields[name].annotation)
                if value.lower() in options:
                    values[name] = value.lower()
                elif value.lower() == "none" and types.NoneType in options:
                    values[name] = None
        return values


def options_of(annotation: Any) -> list[Any]:
    """The types and literal words that an annotation allows, with unions flattened."""
    origin = get_origin(annotation)
    if origin is Annotated:
        return options_of(get_args(annotation)[0])
    if origin in (Union, types.UnionType):
        return [option for member in get_args(annotation) for option in options_of(member)]
    return list(get_args(annotation)) if origin is Literal else [annotation]


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    if isinstance(value, float) and value.is_integer() and abs(value) >= 2**63:
        return int(value)  # So that a count is refused for its size, and not for its type.
    if isinstance(value, str):
        for kind in (int, float):
            try:
                return kind(value)
            except ValueError:
                continue
    return value


_NUMBER = BeforeValidator(_number)
Number: TypeAlias = Annotated[float, _NUMBER]
Positive: TypeAlias = Annotated[float, Field(gt=0), _NUMBER]
NonNegative: TypeAlias = Annotated[float, Field(ge=0), _NUMBER]
Fraction: TypeAlias = Annotated[float, Field(ge=0, le=1), _NUMBER]
Count: TypeAlias = Annotated[int, Field(ge=1, lt=2**63), _NUMBER]
Whole: TypeAlias = Annotated[int, Field(ge=0, lt=2**63), _NUMBER]
Auto: TypeAlias = Literal["auto"]


class Linear(Section):
    """A value that moves from `start` to `end` over `steps` env steps, and then stays."""

    start: NonNegative
    end: NonNegative
    steps: Count


class Position(NamedTuple):
    """Where an actor's envs stand in the run."""

    env_steps: int
    episodes: int
    first_env: int
    """The number, among all envs of the run, of this actor's first."""
    total_envs: int
    envs: int = 1

    @property
    def ranks(self) -> Array:
        """[envs]: from 0 for the run's first env to 1 for its last."""
        return (self.first_env + np.arange(self.envs)) / max(1, self.total_envs - 1)


def value_at(schedule: float | Linear, env_steps: int) -> float:
    if not isinstance(schedule, Linear):
        return schedule
    done = min(1.0, env_steps / schedule.steps)
    return schedule.start + done * (schedule.end - schedule.start)


def _shape(value: Any) -> str:
    return "<linear>" if isinstance(value, dict | Linear) else "<number>"


def at_most_one(schedule: Any) -> Any:
    if isinstance(schedule, Linear) and max(schedule.start, schedule.end) > 1:
        raise ValueError("should start and end between 0 and 1")
    return schedule


Schedule: TypeAlias = Annotated[
    Annotated[NonNegative, Tag("<number>")] | Annotated[Linear, Tag("<linear>")],
    Discriminator(_shape),
]
FractionSchedule: TypeAlias = Annotated[
    Annotated[Fraction, Tag("<number>")] | Annotated[Linear, Tag("<linear>")],
    Discriminator(_shape),
    AfterValidator(at_most_one),
]


class Conflict(ValueError):
    """Settings that are each valid, but not together. The message is a whole sentence."""

    def __init__(self, message: str, *keys: str) -> None:
        super().__init__(message)
        self.keys = keys
