"""Every setting that does not belong to one agent."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    Field,
    JsonValue,
    PrivateAttr,
    SerializeAsAny,
    WrapValidator,
    field_validator,
    model_validator,
)

from distrl.config.data import DataSettings
from distrl.config.players import Opponents, PlayerSettings
from distrl.config.values import (
    Auto,
    Conflict,
    Count,
    Fraction,
    FractionSchedule,
    Linear,
    NonNegative,
    Number,
    Positive,
    Schedule,
    Section,
    Whole,
)
from distrl.redaction import leaves, mapped, masked

MOST_CASE_VALUES = 4000


def _with_infinities(value: Any, validate: Callable[[Any], Any]) -> Any:
    """An argument may be infinite, unlike a setting."""
    validate(mapped(lambda _, one: 0 if one in (math.inf, -math.inf) else one, value))
    return value


Arguments = Annotated[dict[str, JsonValue], WrapValidator(_with_infinities)]
Some = Annotated[Count, Field(le=65_536)]
Many = Annotated[Count, Field(le=1_000_000)]


class EnvSettings(Section):
    id: str | None = None
    """A Gymnasium id, `module:Id-v0`, `file.py:callable` or `package.module:callable`."""
    kwargs: Arguments = Field(default_factory=dict)
    """Keyword arguments for the env."""
    wrappers: list[str | dict[str, Arguments]] = Field(default_factory=list)
    """Applied in order. Each is a name, or `{name: {its arguments}}`. A bare name is one of
    `gymnasium.wrappers`; others are written as `env.id` is."""
    max_episode_steps: Count | None = None
    """Truncates episodes at this length, in place of the env's own limit."""
    cutoff_steps: Count = 10_000
    """If the env declares no time limit, episodes that have to end are truncated at this length.
    Evaluation allows twice the longest episode that training has seen end, if that is more."""
    frame_stack: Annotated[Count, Field(le=255)] | Auto = "auto"
    """How many of the latest observations the network sees. `auto` is 4 for Atari, else 1."""
    resize: tuple[Count, Count] | Auto | None = "auto"
    """`[height, width]` for images. `auto` is 84×84 for Atari, else unchanged."""
    grayscale: bool | Auto = "auto"
    """Turns RGB images grey. `auto` does so for Atari only."""
    image_layout: Literal["auto", "channels_first", "channels_last", "flat"] = "auto"
    """How to read arrays of two or three axes. `flat` makes them vectors."""
    use_action_mask: bool = True
    """Obeys the env's action mask, if it has one."""
    summed_info: list[str] = Field(default_factory=list)
    """Keys of `info` that are summed over an episode. Other keys give their last value."""
    privileged: list[str] = Field(default_factory=list)
    """Keys of a `Dict` observation that only critics see. The policy acts without them."""
    exclusive: bool = False
    """Only one instance of the env ever exists, and its episodes are never paused."""
    max_instances: Annotated[Count, Field(ge=2, le=65_536)] | None = None
    """The most instances that may be open at once, as with few licences. Evaluation gets those
    that the actors leave, and at least one."""
    not_secret: list[str] = Field(default_factory=list)
    """Keys whose values only look like secrets, and so may be stored and shown."""
    action_mask_layout: Literal["auto", "joint", "per_element"] = "auto"
    """Whether a mask has a flag for each combination of an action's elements, or for each value of
    each element. `auto` reads that from its shape, and asks if both would fit."""
    step_timeout_seconds: Positive | None = 300.0
    """The longest that a step, reset or close may take; making the env gets 300 s more. An
    update has the same limit, but at least a minute. With `runtime=inline`, only an env in a
    process of its own has one."""


class AgentSettings(Section):
    """What every agent has. Each agent's module adds its own."""

    fixed: ClassVar[tuple[str, ...]] = ("name", "reward_scale")

    name: str
    """The algorithm: a built-in one, or your own as `file.py:Class` or `package.module:Class`."""
    gamma: Fraction = 0.99
    """The discount per step."""
    reward_scale: Positive | Auto = 1.0
    """Multiplies rewards, after clipping. Like clipping, it changes learning and not scores. `auto`
    chooses it from the first rewards, and also offsets the values of a large constant reward."""
    reward_clip: Positive | None = None
    """Clips rewards to plus or minus this."""
    terminal_on_life_loss: bool = False
    """Learns as if a lost Atari life ended the episode. The game goes on."""

    @property
    def fixed_reward_scale(self) -> float:
        """With `auto` the replay keeps the env's rewards, and the learner scales them."""
        return 1.0 if self.reward_scale == "auto" else self.reward_scale


class NetworkSettings(Section):
    fixed = ("convolutions", "hidden", "layer_norm", "normalize")

    encoder: str = "auto"
    """For images: `nature` (the Nature CNN), `impala` (residual, and far costlier), `grid` (for
    small grids) or `flat`; `auto` picks by size. Or your own module, for the whole observation:
    `file.py:Class`."""
    encoder_kwargs: Arguments = Field(default_factory=dict)
    """Keyword arguments for your own encoder."""
    convolutions: list[tuple[Count, Count, Count]] | None = None
    """`[channels, kernel, stride]` for each layer, in place of a named encoder."""
    hidden: list[Count] = Field(default_factory=lambda: [128, 128])
    """Widths of the layers after the encoder."""
    layer_norm: bool = True
    """Puts a LayerNorm before each hidden layer's ReLU."""
    normalize: bool = True
    """Standardises vectors and small grids by their running mean and deviation."""

    @field_validator("encoder")
    @classmethod
    def _known_encoder(cls, name: str) -> str:
        if name.lower() in ("auto", "nature", "impala", "grid", "flat"):
            return name.lower()
        if ":" not in name:
            raise ValueError("should be auto, nature, impala, grid, flat or file.py:Class")
        return name

    @property
    def has_own_encoder(self) -> bool:
        return ":" in self.encoder

    @model_validator(mode="after")
    def _one_encoder(self) -> Self:
        if self.convolutions is not None and self.encoder != "auto":
            raise Conflict(
                "network.convolutions and network.encoder both choose the encoder. "
                "Set network.convolutions=null, or network.encoder=auto.",
                "convolutions",
                "encoder",
            )
        if self.encoder_kwargs and not self.has_own_encoder:
            raise Conflict(
                "network.encoder_kwargs is for your own encoder. "
                "Set network.encoder=file.py:Class, or remove it.",
                "encoder_kwargs",
            )
        return self


class ActorSettings(Section):
    count: Some | Auto = "auto"
    """Actor processes. `auto` fits the cores and, with `actors.device=cuda`, the GPU's memory."""
    envs_each: Some | Auto = "auto"
    """Envs in each actor. `auto` shares out `actors.envs_total`, as evenly as it can."""
    envs_total: Some = 16
    """Envs in the whole run while `actors.envs_each` is `auto`, so that it learns alike on any
    machine."""
    stepping: Literal["auto", "serial", "processes"] = "auto"
    """Whether an actor's envs take turns, or each runs in a child process. `auto` takes processes
    for an env that waits, or whose instances cannot share a process."""
    sync_every_steps: Count | Auto = "auto"
    """An actor sends a chunk and fetches weights after this many steps of all its envs. `auto` is
    32 for each env (64 with stacked frames), and at least 128."""
    device: Literal["cpu", "cuda"] = "cpu"
    """Where the actors and the evaluator run the policy. Envs always step on CPUs."""


class ReplaySettings(Section):
    fixed = ("alpha", "prefill")

    capacity: Count = 200_000
    """Transitions in all shards together."""
    shards: Some | Auto = "auto"
    """Replay processes. `auto` is one for every 64 actors."""
    warmup: Whole = 2_000
    """Transitions to collect before the first update. Logs and demonstrations count."""
    samples_per_insert: Positive | None = 16.0
    """How often a transition is sampled, on average. With `null`, neither the actors nor the
    learner ever wait for the other."""
    alpha: Fraction = 0.6
    """The priority exponent; 0 is uniform."""
    beta: FractionSchedule = Linear(start=0.4, end=1.0, steps=500_000)
    """The importance weights' exponent."""
    priority_epsilon: Positive = 1e-3
    """Added to each absolute TD error, so that every transition can be drawn."""
    storage: Literal["memory", "disk"] = "memory"
    """`disk` keeps observations in files in the run directory."""
    hindsight: Annotated[Whole, Field(le=64)] = 0
    """On a goal env: copies of each transition, each with a goal that its episode achieved later.
    They count towards `replay.capacity` and `replay.warmup`, but not as steps."""
    prefill: str | None = None
    """Demonstrations that the run has before its first step, in any form of `data.path`."""
    keep_on_change: bool | None = None
    """Whether the replay stays when a resume changes the env. Such a resume needs it, and it holds
    for that one resume."""

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if self.warmup > self.capacity:
            raise Conflict(
                f"replay.warmup ({self.warmup:,}) is above replay.capacity ({self.capacity:,}). "
                "Lower replay.warmup, or raise replay.capacity.",
                "warmup",
                "capacity",
            )
        if self.shards != "auto" and self.shards > self.capacity:
            raise Conflict(
                "replay.shards is above replay.capacity. Use fewer shards.", "shards", "capacity"
            )
        return self


class LearnerSettings(Section):
    fixed = ("optimizer",)

    device: str = "auto"
    """`cpu`, `cuda` or `cuda:N`. `auto` takes a GPU if one works and the network is large enough
    to gain."""
    device_cache: bool | Auto = "auto"
    """Keeps the replay's observations on the learner's device. `auto` does on a GPU with room for
    them. `true` works on a CPU too."""
    cuda_graph: bool | Auto = "auto"
    """Replays each update as one CUDA graph. Where that fails, `auto` warns and updates eagerly,
    and `true` ends the run."""
    gpu_fraction: Annotated[Positive, Field(le=1)] = 1.0
    """The share of a GPU that Ray reserves for the learner."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """`auto` takes bf16 where the hardware has it and the network is large enough to gain. A GPU
    also uses TF32, unless this is `fp32`."""
    threads: Annotated[Count, Field(le=1024)] | Auto = "auto"
    """The learner's CPU threads. `auto` is one for a small network. A large one gets the spare
    cores, and at least two; on Ray it takes fewer for as long as that is faster."""
    batch_size: Many = 256
    """Transitions in an update; for `r2d2`, sequences."""
    batches_per_call: Some | Auto = "auto"
    """The most batches sampled at once. `auto` is 64; up to 256 if they are small, and fewer if
    their observations are large and not cached, or if the actors' weights would grow old."""
    publish_every_updates: Count | Auto = "auto"
    """Updates between broadcasts of the weights. `auto` broadcasts after each sample call; less
    often on a GPU whose calls are short, and with many actors."""
    optimizer: Literal["adam", "rmsprop"] = "adam"
    """The optimiser."""
    lr: Schedule = 1e-3
    """The learning rate."""
    square_decay: Annotated[Fraction, Field(lt=1)] | Auto = "auto"
    """The decay of the mean squared gradient. `auto` is 0.999 for Adam and 0.99 for RMSprop."""
    optimizer_epsilon: Positive = 1e-8
    """Added to the root of the mean squared gradient."""
    epsilon_inside_root: bool = False
    """For RMSprop: adds `learner.optimizer_epsilon` before the root is taken, as some papers do."""
    max_grad_norm: Positive | None = 10.0
    """Clips the gradient's norm."""

    @field_validator("device")
    @classmethod
    def _known_device(cls, name: str) -> str:
        kind, _, index = name.lower().partition(":")
        if name.lower() in ("auto", "cpu", "cuda") or (kind == "cuda" and index.isdecimal()):
            return name.lower()
        raise ValueError("should be auto, cpu, cuda or cuda:N")

    @model_validator(mode="after")
    def _root_is_rmsprops(self) -> Self:
        if self.epsilon_inside_root and self.optimizer != "rmsprop":
            raise Conflict(
                "learner.epsilon_inside_root is for RMSprop. Set it to false, or set "
                "learner.optimizer=rmsprop.",
                "epsilon_inside_root",
                "optimizer",
            )
        return self


class EvalEnvSettings(Section):
    id: str | None = None
    """Another env to evaluate on, with the same spaces."""
    kwargs: Arguments = Field(default_factory=dict)
    """Arguments that replace those of the same names in `env.kwargs`."""
    wrappers: list[str | dict[str, Arguments]] | None = None
    """Replaces `env.wrappers` in evaluation."""
    max_episode_steps: Count | None = None
    """Replaces `env.max_episode_steps` in evaluation."""

    def __bool__(self) -> bool:
        return self != EvalEnvSettings()

    def over(self, env: EnvSettings) -> EnvSettings:
        given = {name: value for name, value in self if value is not None}
        return env.model_copy(update=given | {"kwargs": env.kwargs | self.kwargs})


class EvalSettings(Section):
    every_steps: Count | None = 10_000
    """Steps between evaluations; `null` turns them off."""
    every_updates: Count | None = 10_000
    """The same in a run on logs alone, which takes no steps."""
    episodes: Many = 10
    """Episodes in an evaluation. A result that would be the best, or end the run, is checked on as
    many fresh episodes."""
    cases: Annotated[list[Arguments], Field(min_length=1)] | None = None
    """Options for the env's `reset`, or a YAML or JSON file with a list of them. An evaluation then
    plays each once, in place of `eval.episodes`."""
    baseline: str | None = None
    """What the policy should beat, on the same episodes: `file.py:function`, a policy or a run."""
    opponent: Opponents = "random"
    """With several teams: whom the policy is scored against, of the kinds of `players.opponents`.
    Here `self` is the policy itself."""
    at_most: dict[str, Number] = Field(default_factory=dict)
    """Limits on the means of keys of `info`. A policy within them beats any that is not."""
    actions: Literal["auto", "greedy", "sampled"] = "auto"
    """How a policy with a distribution acts, in evaluation and once it is saved. `auto` samples
    against opponents, and otherwise only where that is clearly better."""
    epsilon: Fraction = 0.0
    """The probability of a random action in evaluation."""
    metric: str = "score"
    """What picks the best policy and stops the run: `score`, or a key of `info`."""
    mode: Literal["max", "min"] = "max"
    """Which way `eval.metric` is better, for the best policy, `stop.score` and reports."""
    missing: Number | None = None
    """The value of `eval.metric` for an episode whose `info` lacks it. Without it, the policy with
    fewer such episodes is the better."""
    env: EvalEnvSettings = EvalEnvSettings()

    @model_validator(mode="after")
    def _missing_needs_a_key(self) -> Self:
        if self.missing is not None and self.metric == "score":
            raise Conflict(
                "eval.missing is for a key of info, and every episode has a score. Set "
                "eval.metric, or remove eval.missing.",
                "missing",
            )
        return self

    @property
    def count(self) -> int:
        """The episodes of an evaluation."""
        return len(self.cases) if self.cases else self.episodes

    @field_validator("cases")
    @classmethod
    def _few_enough(cls, cases: Any) -> Any:
        if len(leaves(cases)) > MOST_CASE_VALUES:
            raise ValueError(
                f"should hold at most {MOST_CASE_VALUES:,} values. Keep the data in the env, and "
                "give only what picks each case"
            )
        return cases

    @property
    def sign(self) -> int:
        """Times this, a higher value of the metric is better."""
        return 1 if self.mode == "max" else -1


class StopSettings(Section):
    steps: Count | None = 500_000
    """Stops after this many env steps."""
    updates: Count | None = None
    """Stops after this many updates. It is the budget of a run on logs alone."""
    episodes: Count | None = None
    """Stops after this many training episodes."""
    seconds: Positive | None = None
    """Stops after this many seconds of training, not counting the start-up."""
    score: Number | None = None
    """Stops when an evaluation's mean of `eval.metric` reaches this. With evaluation off, the mean
    is that of the latest 100 training episodes."""


class CheckpointSettings(Section):
    every_seconds: Positive | None = 120.0
    """Seconds from one checkpoint to the next. With `null`, one is made only when the run ends."""
    keep: Count = 2
    """The number of checkpoints to keep."""
    replay: bool = True
    """Saves the replay too. Without it, a resumed run collects `replay.warmup` steps anew."""
    snapshot_every_steps: Count | None = None
    """Steps between numbered policies in `snapshots/`, all of which are kept."""


class ClusterSettings(Section):
    actor_cpus: NonNegative = 1.0
    """The CPUs that each actor reserves on a cluster, and so what an autoscaler is asked for."""
    actor_gpus: Annotated[Positive, Field(le=1)] = 0.02
    """With `actors.device=cuda`: the share of a GPU that an actor or the evaluator reserves."""
    stable_resources: dict[str, Positive] = Field(default_factory=dict)
    """Ray resources that the learner and each shard reserve, such as `{on_demand: 0.01}`."""
    stable_labels: dict[str, str] = Field(default_factory=dict)
    """Ray labels that the nodes of the learner and the shards must have. Without labels or
    resources, they prefer the driver's node."""
    wait_seconds: Positive = 60.0
    """How long the learner, a shard or the first actor may wait for room on a cluster."""
    files: list[str] = Field(default_factory=list)
    """Patterns of more files that travel to other nodes, such as `data/*.csv`."""


@dataclass
class Origin:
    """How a config's values were given. It plays no part in comparing configs."""

    variables: dict[str, tuple[Any, str]] = field(default_factory=dict, compare=False)
    """By path: a value, and the text with `${env:NAME}` from which it came."""
    given: frozenset[str] = field(default=frozenset(), compare=False)
    """The settings that the user gave, and no preset."""
    source: dict[str, Any] | None = field(default=None, compare=False)
    """What the config itself said, without overrides. None for a run's own settings."""


class Config(Section):
    seed: Whole = 0
    """Seeds every env, network and sampler of the run."""
    run_dir: str | None = None
    """Where the run is written. By default, a new folder under `runs/`. At a URL such as
    `s3://bucket/run`, it is mirrored from a local folder."""
    runtime: Literal["ray", "inline"] = "ray"
    """`inline` runs every role in one process: repeatable, and open to a debugger."""
    ray_address: str | None = None
    """A Ray cluster to join: its head's `HOST:PORT`, or `auto` for the one that this machine is a
    node of. By default `RAY_ADDRESS`. With neither, or with `local`, a private Ray starts."""
    init_from: str | None = None
    """A run, a policy file or a URL, whose weights a new run starts from."""
    max_restarts: Whole = 10
    """How many times in a row a process or an env is replaced before the run saves and fails."""
    trackers: list[Literal["mlflow", "wandb"]] = Field(default_factory=list)
    """`mlflow`, `wandb` or both. Each needs the extra of its name, and is set up by its own
    environment variables."""
    env: EnvSettings = EnvSettings()
    agent: SerializeAsAny[AgentSettings]
    data: DataSettings = DataSettings()
    network: NetworkSettings = NetworkSettings()
    actors: ActorSettings = ActorSettings()
    players: PlayerSettings = PlayerSettings()
    replay: ReplaySettings = ReplaySettings()
    learner: LearnerSettings = LearnerSettings()
    eval: EvalSettings = EvalSettings()
    stop: StopSettings = StopSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    cluster: ClusterSettings = ClusterSettings()

    _origin: Origin = PrivateAttr(default_factory=Origin)

    @property
    def origin(self) -> Origin:
        return self._origin

    @field_validator("trackers", mode="before")
    @classmethod
    def _listed(cls, given: Any) -> Any:
        names = [given] if isinstance(given, str) else [] if given is None else given
        is_text = isinstance(names, list) and all(isinstance(one, str) for one in names)
        return list(dict.fromkeys(one.lower() for one in names)) if is_text else names

    @model_validator(mode="after")
    def _one_exclusive_env(self) -> Self:
        if self.env.exclusive and self.eval.env:
            raise Conflict(
                "env.exclusive allows one env, and eval.env would be a second. Remove eval.env, "
                "and score the policy afterwards with `distrl eval RUN env.KEY=VALUE`.",
                "env.exclusive",
                "eval.env",
            )
        if self.env.exclusive and {self.actors.count, self.actors.envs_each} - {"auto", 1}:
            raise Conflict(
                "env.exclusive allows one env. Set actors.count=1 and actors.envs_each=1.",
                "env.exclusive",
                "actors.count",
                "actors.envs_each",
            )
        return self

    @model_validator(mode="after")
    def _cluster_needs_ray(self) -> Self:
        if self.runtime == "inline" and self.ray_address not in (None, "local"):
            raise Conflict(
                "runtime=inline runs in one process, and ray_address names a cluster. "
                "Set runtime=ray, or remove ray_address.",
                "runtime",
                "ray_address",
            )
        return self

    @property
    def is_offline(self) -> bool:
        """Whether it learns from logs alone. Its clock then counts updates."""
        return self.data.path is not None and self.data.share is None

    @property
    def budget(self) -> int | None:
        """By the run's clock, as `eval_period` is."""
        return self.stop.updates if self.is_offline else self.stop.steps

    @property
    def eval_period(self) -> int | None:
        return self.eval.every_updates if self.is_offline else self.eval.every_steps

    @property
    def cluster_address(self) -> str | None:
        address = self.ray_address or os.environ.get("RAY_ADDRESS")
        return address if address and address != "local" and self.runtime == "ray" else None

    @property
    def step_timeout(self) -> float | None:
        return self.env.step_timeout_seconds if self.runtime == "ray" else None

    def plain(self) -> dict[str, Any]:
        """With secrets, but without the settings that belong to one place or one resume."""
        plain = self.model_dump(mode="json", exclude={"run_dir", "ray_address"})
        plain["replay"]["keep_on_change"] = None
        return plain

    def written(self) -> dict[str, Any]:
        """As `plain`, with each `${env:NAME}` back in the place of its value."""

        def restored(path: str, value: Any) -> Any:
            found, text = self._origin.variables.get(path, (value, value))
            return text if found == value else value

        return dict(mapped(restored, self.plain()))

    def saved(self) -> dict[str, Any]:
        """As `written`, without secrets. Only this may be stored or shown."""
        return dict(masked(self.written(), self.env.not_secret)[0])

    def secrets(self) -> dict[str, Any]:
        return masked(self.written(), self.env.not_secret)[1]


def dotted(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Saved settings by their dotted keys. A setting's own mapping stays whole."""
    settings: dict[str, Any] = {}
    for name, value in tree.items():
        is_section = isinstance(value, dict) and (not prefix or f"{prefix}{name}" == "eval.env")
        settings |= dotted(value, f"{prefix}{name}.") if is_section else {f"{prefix}{name}": value}
    return settings
