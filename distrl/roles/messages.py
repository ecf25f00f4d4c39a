"""What the roles say to each other.

The coordinator hands out three kinds of job, and each is answered by a report: a `RolloutJob`
for an actor, a `TrainJob` for the learner, an `Evaluation` for the evaluator. `RolloutReport` and
`TrainJob` are in `replay/flow/control.py`, since flow control reads and makes them.
"""

import enum
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from distrl.arrays import Array, State
from distrl.config.values import Position
from distrl.envs.stepping.records import Episode
from distrl.replay.samples import ShardStatus
from distrl.roles.estimate import Estimate
from distrl.roles.tally import Score, Tally
from distrl.roles.weights import Weights

ROLLOUT_SECONDS = 1.0

Interrupted = Callable[[], bool]
"""A role calls this between steps or updates, and cuts its job short when it is true."""


class Stop(enum.Enum):
    """In place of a job: there will be no more."""

    STOP = enum.auto()


class Assignment(NamedTuple):
    """What `set_env_attr` gave an attribute."""

    value: Any
    times: int
    """Counts the calls, so that a value that is set again is applied again."""


@dataclass(frozen=True)
class RolloutJob:
    steps: int
    weights: Weights
    position: Position
    seconds: float | None = ROLLOUT_SECONDS
    """After this a Ray actor sends what it has, so that a slow env's steps are soon learned."""
    env_attributes: dict[str, Assignment] = field(default_factory=dict)
    to_the_end: bool = False
    """Whether it plays its episodes out, which leaves the actor's envs free."""
    may_lag: bool = True
    """Whether the actor may keep its weights, if these are slow to come."""


class DeviceUse(NamedTuple):
    """What the learner really uses."""

    name: str
    precision: str
    cache: bool
    graph: bool


class Notice(NamedTuple):
    """A sentence for the run's log. A warning is also shown."""

    text: str
    is_warning: bool = False


@dataclass(frozen=True)
class TrainReport:
    updates: int
    weights: Weights
    metrics: dict[str, float] = field(default_factory=dict)
    shards: list[ShardStatus] = field(default_factory=list)
    seconds: float = 0.0
    fetch_seconds: float = 0.0
    has_learned: bool = True
    state: Any = None
    """The handle of the learner's state."""
    device: DeviceUse | None = None
    batches_per_call: int | None = None
    """The most that it wants in a train job, which depends on its device."""
    notices: list[Notice] = field(default_factory=list)


@dataclass(frozen=True)
class Best:
    """The run's best policy."""

    weights: Weights
    samples: bool
    score: Score
    is_provisional: bool = True
    """Until it has been scored on episodes that played no part in choosing it."""
    shared_scores: tuple[float | None, ...] = ()
    """Then: on the episodes that all runs share. None where one failed or lacked the metric."""
    curve: tuple[int, list[Episode]] | None = None
    """A cutoff, and its episodes of the curve under that one."""
    env_steps: int | None = None
    """At which its weights were taken."""
    shared_excess: float | None = None
    """Over its limits, on the episodes that all runs share."""
    remark: str = ""
    """On its actions."""
    traces: dict[str, list[Episode]] = field(default_factory=dict)
    """Of one of the episodes that gave its final score, and of the baseline's."""
    estimate: Estimate | None = None
    """From logs."""


@dataclass(frozen=True)
class Evaluation:
    weights: Weights
    env_steps: int
    tally: Tally
    cutoff_steps: int
    best: Best | None = None
    mark: float | None = None
    """`stop.score`."""
    tries_sampling_below: float | None = None
    """What training, which samples, scores."""
    random_indices: range = range(0)
    """Of episodes to play at random too."""
    is_last: bool = False
    """Whether the final evaluation follows, and compares these weights with the best."""
    ratings: dict[str, float] = field(default_factory=dict)
    """Of the past policies of self-play, by their steps and oldest first."""


@dataclass(frozen=True)
class FinalEvaluation:
    """Chooses among the best policy and some `others`, and scores the winner."""

    best: Best | None
    others: list[Weights]
    """The last of them is the run's last."""
    tally: Tally
    cutoff_steps: int
    episodes_each: float
    """How many episodes there is time for in each env."""
    mark: float | None = None


@dataclass(frozen=True)
class EvaluationReport:
    job: Evaluation | FinalEvaluation
    seconds: float
    env_faults: list[str] = field(default_factory=list)
    is_complete: bool = False
    episodes: list[Episode] = field(default_factory=list)
    """For the curve."""
    samples: bool = False
    """Whether the newest weights did."""
    best: Best | None = None
    """If that has changed, or its score."""
    confirmed: Score | None = None
    """If they reached the mark on fresh episodes too: the worse of the two scores."""
    random_episodes: list[Episode] = field(default_factory=list)
    baseline_episodes: list[Episode] | None = None
    """The same as the curve's."""
    ratings: dict[str, float] | None = None
    rating: float | None = None
    """In self-play: of the past policies, and of the weights that were evaluated."""
    estimated: Score | None = None
    """From logs, in place of episodes."""


class Evaluated(NamedTuple):
    job: Evaluation
    metrics: dict[str, float]
    samples: bool


class Metric(NamedTuple):
    env_steps: int
    seconds: float
    name: str
    value: float


class Saved(NamedTuple):
    coordinator: State
    learner: Any
    """The handle of its state."""


@dataclass(frozen=True)
class RunStatus:
    """The run as the driver sees it."""

    progress: int = 0
    """By the run's clock."""
    env_steps: int = 0
    updates: int = 0
    episodes: int = 0
    seconds: float = 0.0
    """Since the learner's first weights, over all resumes."""
    warmed_up: tuple[int, float] | None = None
    """The steps and seconds at which the warm-up ended."""
    training_seconds: float = 0.0
    """`seconds`, but it stands still once training has ended."""
    score: Score | None = None
    best: Best | None = None
    samples: bool = False
    """Whether the latest evaluation did."""
    cutoff_steps: int = 0
    policy_lag: float | None = None
    shards: list[ShardStatus] = field(default_factory=list)
    busy: dict[str, float] = field(default_factory=dict)
    """Seconds that each role has worked; for the actors, the mean."""
    waited: float = 0.0
    """Of the actors' seconds since this start, those in which they waited for their envs."""
    latest: Weights | None = None
    stop_reason: str | None = None
    device: DeviceUse | None = None
    random_score: float | None = None
    rating: float | None = None
    results: dict[str, float] = field(default_factory=dict)
    """The shares of the latest evaluation's games that were won, drawn and lost."""
    ranges: dict[str, Array] = field(default_factory=dict)
    """Of the observation's vectors."""

    # The rest is what is new since the last status.
    metrics: list[Metric] = field(default_factory=list)
    is_best_new: bool = False
    evaluated: list[Evaluated] = field(default_factory=list)
    """For `on_eval`."""
    numbered: dict[int, Weights] = field(default_factory=dict)
    """By env steps."""
    saved: Saved | None = None
    env_faults: Counter[str] = field(default_factory=Counter)
    notices: list[Notice] = field(default_factory=list)
