"""Making an agent act and learn once, with no env, on frames that the env has shown."""

from typing import Any

import numpy as np
import torch

from distrl.agent import Position
from distrl.agent.acting import ActingModel, Behaviour, Decision
from distrl.agent.builder import Builder
from distrl.agent.trainer import Trainer
from distrl.arrays import MASK, Observation
from distrl.envs.stepping.records import Outcome
from distrl.networks.devices import Transfer
from distrl.replay.chunk import Chunk
from distrl.replay.queued import EpisodeRows
from distrl.replay.reward_scale import RewardScale
from distrl.replay.sampler import ShardedSampler
from distrl.replay.shard import Shard, ShardSpec

ENVS, STEPS = 3, 4
"""Few envs, and a number that a mistaken axis is unlikely to have."""


def behaviour_of(agent: Builder, model: ActingModel, seed: int = 0) -> Behaviour:
    behaviour = agent.behaviour(model, ENVS, np.random.default_rng(seed))
    behaviour.follow(Position(0, 0, 0, ENVS, ENVS))
    return behaviour


def acted(agent: Builder, behaviour: Behaviour, frames: Observation, step: int) -> Decision:
    return behaviour.act(observed(agent, frames, step), np.full(ENVS, not step))


def observed(agent: Builder, frames: Observation, step: int = 0) -> Observation:
    stack, shown = agent.spec.codec.stack, _shown(frames, step)
    return {k: v if k == MASK else v[:, None].repeat(stack, 1) for k, v in shown.items()}


def played(agent: Builder, behaviour: Behaviour, frames: Observation) -> Chunk:
    """One episode in each env."""
    data = agent.data
    writer, steps = data.writer(data.layout(), ENVS, 0, 0), max(STEPS, data.observations_each)
    for step in range(steps + 1):
        stepped, last, no = np.full((ENVS, 3), [step < steps, step == steps - 1, False]).T
        outcome = Outcome(stepped, 0.1 * (step + np.arange(ENVS)) * stepped, no, last, no, [])
        action, columns = acted(agent, behaviour, frames, step)
        writer.append(_shown(frames, step), action, data.with_info(columns, outcome), outcome)
    return writer.take(_shown(frames, 0), is_last=True)[0]


def learn_from(chunk: Chunk, agent: Builder, trainer: Trainer, device: torch.device) -> None:
    """With all the periodic work."""
    stack, (stored, _, queued) = (
        agent.spec.codec.stack,
        agent.data.deliver(chunk, agent.rule, RewardScale()),
    )
    for batch in trainer.batches(EpisodeRows([queued], agent.rule, stack), 0) if queued else ():
        trainer.update(batch, 0, all_due=True)
    if stored:
        rows = EpisodeRows([stored], agent.rule, stack)
        trainer.observe(*Transfer(device).send(rows.observation(np.arange(len(rows.stepped)))))
        trainer.update(batch_from(stored, agent, device), 0, all_due=True)


def batch_from(chunk: Chunk, agent: Builder, device: torch.device) -> Any:
    assert agent.items is not None
    size, stack = agent.spec.learner.batch_size, agent.spec.codec.stack
    (shard := Shard(ShardSpec(0, chunk.transitions, 0, agent.items, stack))).insert(chunk, None)
    mixed = ShardedSampler(size, np.random.default_rng(0)).mix([shard.sample(size)], np.ones(1), 1)
    parts = mixed.observation, mixed.next_observation, mixed.fields
    first = ({key: values[0] for key, values in one.items()} for one in parts)
    return agent.data.batch(*Transfer(device).send(*first))


def _shown(frames: Observation, step: int) -> Observation:
    rows = step + np.arange(ENVS)
    return {key: one.take(rows, axis=0, mode="wrap") for key, one in frames.items()}
