"""What the coordinator asks of flow control, and the messages that pass through it."""

from dataclasses import dataclass, field

from distrl.arrays import State
from distrl.config.settings import ReplaySettings
from distrl.envs.stepping.records import Episode
from distrl.replay.chunk import Chunk
from distrl.replay.ranges import Ranges
from distrl.replay.samples import ShardStatus


@dataclass(frozen=True)
class RolloutReport:
    actor: int
    steps: int
    episodes: list[Episode]
    version: int
    """Of the weights that it acted on."""
    seconds: float
    shards: list[ShardStatus] = field(default_factory=list)
    """Of those that took its chunks."""
    chunk: Chunk | None = None
    """Its chunk itself, for the queue."""
    env_faults: list[str] = field(default_factory=list)
    ranges: Ranges = field(default_factory=Ranges)
    waited: float = 0.0
    """The seconds that it spent waiting for its envs, if they are known to wait."""


@dataclass(frozen=True)
class TrainJob:
    progress: int
    """By the run's clock, which schedules follow."""
    batches: int = 0
    """To draw from the replay."""
    masses: list[float] = field(default_factory=list)
    """Of each shard."""
    chunks: list[Chunk] = field(default_factory=list)
    """From the queue."""
    publish: bool = True
    save: bool = False
    """Whether the report should carry the learner's state. There may be nothing else to it."""


@dataclass(frozen=True)
class FlowSpec:
    """What a kind of data makes its flow control from."""

    replay: ReplaySettings
    shards: int
    rollout_steps: int
    """`actors.sync_every_steps`."""
    batch_size: int
    """In steps, also where a batch holds sequences."""
    batches_per_call: int = 1
    envs_each: float = 1
    """On average."""
    is_parallel: bool = False
    """Whether actors work at the same time, so that one can be late."""
    logs_share: float = 0.0
    """Of each batch. If there is any, the last of the shards holds the logs, and nothing else."""
    logs_steps: int = 0
    """They count towards the warm-up."""

    @property
    def replay_shards(self) -> int:
        """Those that actors fill."""
        return self.shards - bool(self.logs_share)


class FlowControl:
    """The coordinator opens each rollout and train job here, and closes it with its report.

    It is made in the driver and copied to the coordinator, whose process has no torch.
    """

    max_lag: int | None = None
    """For on-policy data: how many rounds actors may be ahead. They then act on the very weights
    that they are given, and no rollout is cut short for time."""
    plays_to_the_end = False
    """Whether a rollout goes on until its episodes have ended."""

    def __init__(self, spec: FlowSpec) -> None:
        self.spec = spec
        self.shards = [ShardStatus(index, 0, 0, 0.0, 0, 0) for index in range(spec.shards)]

    @property
    def replay(self) -> list[ShardStatus]:
        return self.shards[: self.spec.replay_shards]

    @property
    def is_warm(self) -> bool:
        return True

    @property
    def is_settled(self) -> bool:
        """Whether no rollout is open, and the learner has learned from all steps that it must."""
        raise NotImplementedError

    def rollout_steps(self, actors: int) -> int:
        return self.spec.rollout_steps

    def start(self, version: int) -> None:
        """Takes the version of the learner's first weights."""

    def resize(self, wanted: int, present: int) -> None:
        """How many actors the run asks for, and how many are at work."""

    def limit_calls(self, batches: int) -> None:
        """The most batches in a train job from now on."""

    def open_rollout(self, actor: int, steps_left: float) -> int | None:
        """The steps of a new rollout, if the actor may take one."""
        raise NotImplementedError

    def close_rollout(self, report: RolloutReport, version: int) -> dict[str, float]:
        """`version` is the learner's newest. Gives metrics of the rollout's steps."""
        raise NotImplementedError

    def cancel_rollout(self, actor: int) -> None:
        raise NotImplementedError

    def open_train_job(self, progress: int) -> TrainJob | None:
        raise NotImplementedError

    def close_train_job(self, version: int, shards: list[ShardStatus]) -> dict[str, float]:
        """Gives metrics of the steps that it learned from."""
        raise NotImplementedError

    def replace_shard(self, status: ShardStatus) -> None:
        self.shards[status.shard] = status

    def state_dict(self) -> State:
        return {}

    def load_state_dict(self, state: State) -> None:
        pass
