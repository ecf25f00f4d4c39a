"""Making a user's agent act, update, save and load once, on frames that the env has shown."""

import tempfile
from pathlib import Path
from typing import Any, cast

import numpy as np

from distrl.agent import Batch, Position, SequenceBatch
from distrl.agents.adapter import ModuleBuilder
from distrl.agents.builder import CPU, BehaviourPolicy
from distrl.arrays import MASK
from distrl.envs.records import Outcome
from distrl.networks.devices import as_tensors, torch_state
from distrl.replay.chunk import Chunk
from distrl.replay.episodes import EpisodeRows
from distrl.replay.sampler import ShardedSampler
from distrl.replay.sequences import SequenceWriter
from distrl.replay.shard import Shard, ShardSpec
from distrl.replay.writer import ChunkLayout, ChunkWriter
from distrl.roles.loader import batch_of
from distrl.runtime.plan import Plan
from distrl.storage.checkpoints.statefile import read_state, write_state

ENVS, STEPS = 3, 4
"""Few envs, and a number that a mistaken axis is unlikely to have."""


def dry_run(plan: Plan) -> None:
    """Raises what a run would raise."""
    agent, stack = cast(ModuleBuilder, plan.agent), plan.env.recipe.codec.stack
    with torch_state(threads=1, seed=plan.config.seed), tempfile.TemporaryDirectory() as folder:
        model, acting = agent.model(), agent.model(only_acts=True)
        trainer = agent.trainer(model)
        chunk = _played(plan, agent.behaviour(acting, ENVS, np.random.default_rng(0)))
        rows = EpisodeRows([chunk], agent.data_spec.rule, stack)
        for name, read in (("value", model.values), ("q_values", model.q_values)):
            if hasattr(model.module, name):
                read(rows.observation(np.arange(ENVS)))
        for _ in range(2):  # The second update is that of the loaded state.
            if agent.data_spec.replay:
                trainer.observe(as_tensors(rows.observation(np.arange(len(rows.stepped))), CPU))
                trainer.update(_batch(plan, chunk), 0, all_due=True)
            elif agent.data_spec.rollouts:
                for minibatch in trainer.minibatches(rows, 1, 0):
                    trainer.update(minibatch, 0, all_due=True)
            else:
                trainer.learn(rows, 0, all_due=True)
            trainer.metrics()
            write_state(
                Path(folder), {"model": model.state_dict(), "trainer": trainer.state_dict()}
            )
            state, model = read_state(Path(folder)), agent.model()
            model.load_state_dict(state["model"])
            trainer = agent.trainer(model)
            trainer.load_state_dict(state["trainer"])


def _played(plan: Plan, behaviour: BehaviourPolicy) -> Chunk:
    """One episode in each env."""
    sequences, stack = plan.agent.data_spec.sequences, plan.env.recipe.codec.stack
    kind, steps = (SequenceWriter, sequences.rows) if sequences else (ChunkWriter, STEPS)
    writer: Any = kind(ChunkLayout(None, sequences=sequences), ENVS, actor=0)
    behaviour.follow(Position(0, 0, 0, ENVS, ENVS))
    for step in range(steps + 1):
        shown = step + np.arange(ENVS)
        frames = {key: one.take(shown, axis=0, mode="wrap") for key, one in plan.env.frames.items()}
        seen = {k: v if k == MASK else v[:, None].repeat(stack, 1) for k, v in frames.items()}
        first, stepped, last, no = np.full(
            (ENVS, 4), [not step, step < steps, step == steps - 1, False]
        ).T
        action, columns, writer.state = behaviour.act(seen, first)
        writer.append(
            frames, action, columns, Outcome(stepped, 0.1 * shown * stepped, no, last, no, [])
        )
    writer.is_ending = True
    return cast(Chunk, writer.flush())


def _batch(plan: Plan, chunk: Chunk) -> Batch | SequenceBatch:
    data, size, stack = (
        plan.agent.data_spec,
        plan.config.learner.batch_size,
        plan.env.recipe.codec.stack,
    )
    shard = Shard(ShardSpec(0, chunk.transitions, 0, data.rule, stack, sequences=data.sequences))
    shard.insert(chunk, None)
    mixed = ShardedSampler(size, np.random.default_rng(0)).mix([shard.sample(size)], np.ones(1), 1)
    parts = mixed.observation, mixed.next_observation, mixed.fields
    return batch_of(*(as_tensors({k: v[0] for k, v in one.items()}, CPU) for one in parts))
