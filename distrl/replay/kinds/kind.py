"""A kind of data: how steps are written, stored, paced and turned into batches."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from distrl.arrays import BATCHED, EXTRAS, INFO, TOTALS, Array, under
from distrl.config.settings import AgentSettings, Config
from distrl.envs.stepping.records import Outcome
from distrl.errors import InputError
from distrl.networks.encoders import Tensors
from distrl.replay.chunk import Chunk, ReturnRule
from distrl.replay.flow.control import FlowControl, FlowSpec
from distrl.replay.flow.stream import StreamControl
from distrl.replay.items import Items
from distrl.replay.queued import EpisodeRows
from distrl.replay.reward_scale import RewardScale
from distrl.replay.writer import ChunkLayout, ChunkWriter, Writer

USUAL_BATCHES = 64


class Delivery(NamedTuple):
    """Where an actor sends a chunk."""

    stored: Chunk | None = None
    """To a shard."""
    errors: Array | None = None
    """Of its owned steps, for their first priorities. Without, they get the highest so far."""
    queued: Chunk | None = None
    """To the learner, which gets it once."""


class Learning(Protocol):
    """What the learner offers a kind, for its queued steps."""

    batch_size: int
    device: torch.device

    def fit_reward_scale(self, rows: EpisodeRows) -> RewardScale: ...

    def prepare(self, batch: Any) -> Tensors:
        """Calls the agent's."""

    def observe(self, observation: Tensors) -> None:
        """Updates the running normalisation."""


@dataclasses.dataclass(frozen=True)
class Kind:
    """Each role asks it for its own part.

    An actor gets a `writer`, and has it `deliver` each chunk. A shard gets its `items`, and the
    coordinator its `flow`. The learner has it make a `batch` of what was drawn, and `batches` of
    what was queued. Its whole numbers count from 1, or from 0 if that is their default.
    """

    info: Sequence[str] = dataclasses.field(default=(), kw_only=True)
    """Keys of the env's `info` that are stored with each step. One that a step lacks is 0."""

    can_relabel = False
    """Whether it takes hindsight's copies."""
    is_scaled = True
    """Whether the agent is given rewards that `agent.reward_scale=auto` has scaled."""

    @property
    def records_state(self) -> bool:
        """Whether its writer is given the policy's state."""
        return False

    @property
    def steps_each(self) -> int:
        """The steps that one item of a batch is learned from."""
        return 1

    @property
    def observations_each(self) -> int:
        return 2

    @property
    def why_eager(self) -> str | None:
        """Why no graph can hold its updates, as a clause."""
        return None

    @property
    def is_valid(self) -> bool:
        counts = [(getattr(self, one.name), one.default) for one in dataclasses.fields(self)]
        has_keys = isinstance(self.info, list | tuple) and all(type(k) is str for k in self.info)
        return has_keys and all(
            type(count) is int and count >= min(1, usual)
            for count, usual in counts
            if type(usual) is int
        )

    def check(self, config: Config, shards: int) -> None:
        """Raises `InputError` for settings that it cannot work with."""
        if config.replay.hindsight and not self.can_relabel:
            raise InputError(
                f"replay.hindsight needs an agent that learns from replayed transitions alone, and "
                f"{config.agent.name} does not. Set it to 0, or use sac, xqc, dqn, iqn or naf."
            )

    def rule(self, settings: AgentSettings) -> ReturnRule:
        return ReturnRule(
            settings.gamma,
            getattr(self, "n_step", 1),
            settings.fixed_reward_scale,
            settings.reward_clip,
            settings.terminal_on_life_loss,
        )

    def layout(self, stack: int = 1, packed: frozenset[str] = frozenset()) -> ChunkLayout:
        return ChunkLayout(getattr(self, "n_step", 1), stack, packed)

    def writer(self, layout: ChunkLayout, envs: int, actor: int, restart: int) -> Writer:
        return ChunkWriter(layout, envs, actor, restart)

    def with_info(self, columns: dict[str, Array], outcome: Outcome) -> dict[str, Array]:
        """A row that took no step has zeros."""
        if outcome.info or not self.info:
            return columns | outcome.info
        zeros = np.zeros(len(outcome.stepped), np.float32)
        return columns | {f"{group}/{key}": zeros for group in (INFO, TOTALS) for key in self.info}

    def kept(self, columns: dict[str, Array]) -> dict[str, Array]:
        """Those of an actor's columns that are stored with the steps."""
        return {name: one for name, one in columns.items() if name.startswith(BATCHED)}

    def recorded_bytes(self, columns: dict[str, Array]) -> int:
        """What extras, `info` and state add to a stored step, given one step's columns."""
        extras = under(EXTRAS, self.kept(columns)).values()
        return sum(one.nbytes for one in extras) + 4 * len(self.info)

    def deliver(self, chunk: Chunk, rule: ReturnRule, scale: RewardScale) -> Delivery:
        return Delivery(dataclasses.replace(chunk, columns=self.kept(chunk.columns)))

    def items(self, rule: ReturnRule) -> Items | None:
        """None if it has no replay."""
        return Items(rule)

    def flow(self, spec: FlowSpec) -> FlowControl:
        return StreamControl(spec)

    def batches_per_call(self, batch_size: int) -> int:
        return USUAL_BATCHES

    def updates_per_step(self, config: Config) -> float | None:
        ratio = config.replay.samples_per_insert
        return ratio and ratio / config.learner.batch_size / self.steps_each

    def batch(self, now: Tensors, then: Tensors, fields: Tensors) -> Any:
        """From the observations and the fields of its `items`, and their `importance`."""
        raise NotImplementedError

    def scaled(self, batch: Any, scale: RewardScale) -> Any:
        """Such a batch, in the units of `agent.reward_scale=auto`."""
        return batch._replace(reward=scale.rewards(batch.reward, batch.discount))

    def batches(self, rows: EpisodeRows, learning: Learning) -> Iterator[Any]:
        """Each gets one update before the next is asked for."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class OnPolicy(Kind):
    """Steps that go straight to the learner, in rounds, and are then dropped."""

    def check(self, config: Config, shards: int) -> None:
        super().check(config, shards)
        name = config.agent.name
        if config.replay.prefill is not None:
            raise InputError(
                f"{name} learns only from its own steps, so it cannot use replay.prefill. Remove "
                "that, or use another agent."
            )
        if config.learner.publish_every_updates not in self.publishing_periods:
            raise InputError(
                f"{name} must act on its newest weights, so it publishes after each round. "
                "Remove learner.publish_every_updates."
            )

    @property
    def publishing_periods(self) -> tuple[str | int, ...]:
        return ("auto",)

    def deliver(self, chunk: Chunk, rule: ReturnRule, scale: RewardScale) -> Delivery:
        return Delivery(queued=chunk)

    def items(self, rule: ReturnRule) -> None:
        return None

    def scaled(self, batch: Any, scale: RewardScale) -> Any:
        """Its rows were scaled before it was made."""
        return batch


def named_fields(fields: Tensors) -> dict[str, Any]:
    """As the arguments of a batch."""
    groups = {group: under(group, fields) for group in (EXTRAS, INFO)}
    return {k: v for k, v in fields.items() if "/" not in k} | groups


def weighted_mean(losses: Tensor, importance: Tensor, item: str) -> Tensor:
    if losses.shape != importance.shape:
        raise InputError(
            f"the agent's loss has shape {list(losses.shape)}. Give one number for each "
            f"{item}: {list(importance.shape)}."
        )
    return (importance * losses).mean()
