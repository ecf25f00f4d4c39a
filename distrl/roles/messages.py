"""What the roles say to each other.

The coordinator hands out three kinds of job, and each is answered by a report: a `Turn` for an
actor, a `Lesson` for the learner, an `Evaluation` for the evaluator.
"""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from distrl.envs.records import Episode, Position
from distrl.replay.chunk import Chunk
from distrl.replay.samples import ShardStatus
from distrl.roles.weights import Weights

Interrupted = Callable[[], bool]
"""A role calls this between steps or updates, and cuts its job short when it is true."""


class Stop(enum.Enum):
    """In place of a job: there will be no more."""

    STOP = enum.auto()


@dataclass(frozen=True)
class Turn:
    steps: int
    weights: Weights
    position: Position


@dataclass(frozen=True)
class TurnReport:
    actor: int
    steps: int
    episodes: list[Episode]
    version: int
    """Of the weights that it acted on."""
    seconds: float
    shard: ShardStatus | None = None
    """Of the shard that took its chunk."""
    chunk: Chunk | None = None
    """Its chunk itself, for the queue."""


@dataclass(frozen=True)
class Lesson:
    env_steps: int
    batches: int = 0
    """To draw from the replay."""
    masses: list[float] = field(default_factory=list)
    """Of each shard."""
    chunks: list[Chunk] = field(default_factory=list)
    """From the queue."""


@dataclass(frozen=True)
class LessonReport:
    updates: int
    weights: Weights
    metrics: dict[str, float] = field(default_factory=dict)
    shards: list[ShardStatus] = field(default_factory=list)
    seconds: float = 0.0
    fetch_seconds: float = 0.0


@dataclass(frozen=True)
class Evaluation:
    weights: Weights
    env_steps: int


@dataclass(frozen=True)
class EvaluationReport:
    job: Evaluation
    episodes: list[Episode]
    """Empty if it was cut short."""
    seconds: float


class Metric(NamedTuple):
    env_steps: int
    seconds: float
    name: str
    value: float


@dataclass(frozen=True)
class Snapshot:
    """The run as the driver sees it."""

    env_steps: int
    updates: int
    episodes: int
    seconds: float
    """Since the learner's first weights."""
    warmed_up: tuple[int, float] | None
    """The steps and seconds at which the warm-up ended."""
    training_seconds: float
    """`seconds`, but it stands still once training has ended."""
    score: float | None
    best_score: float | None
    policy_lag: float | None
    shards: list[ShardStatus]
    busy: dict[str, float]
    """Seconds that each role has worked; for the actors, the mean."""
    metrics: list[Metric]
    """Those that are new since the last snapshot."""
    latest: Weights | None
    best: Weights | None
    """Only if it is new since the last snapshot."""
    stop_reason: str | None
