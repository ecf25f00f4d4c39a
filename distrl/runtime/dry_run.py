"""Making a user's agent act, update, save and load once, on frames that the env has shown."""

import tempfile
from pathlib import Path
from typing import cast

import numpy as np
import torch

from distrl.agent import Batch, Position
from distrl.agents.adapter import ModuleBuilder
from distrl.agents.builder import CPU, BehaviourPolicy
from distrl.arrays import EXTRAS, MASK, under
from distrl.envs.records import Outcome
from distrl.networks.devices import as_tensors, torch_state
from distrl.replay.chunk import Chunk
from distrl.replay.episodes import EpisodeRows
from distrl.replay.writer import ChunkLayout, ChunkWriter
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
                batch = _batch(plan, chunk, rows)
                trainer.observe(batch.observation)
                trainer.update(batch, 0, all_due=True)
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
    writer, stack = ChunkWriter(ChunkLayout(None), ENVS, actor=0), plan.env.recipe.codec.stack
    behaviour.follow(Position(0, 0, 0, ENVS, ENVS))
    for step in range(STEPS + 1):
        shown = step + np.arange(ENVS)
        frames = {key: one.take(shown, axis=0, mode="wrap") for key, one in plan.env.frames.items()}
        seen = {k: v if k == MASK else v[:, None].repeat(stack, 1) for k, v in frames.items()}
        first, stepped, last, no = np.full(
            (ENVS, 4), [not step, step < STEPS, step == STEPS - 1, False]
        ).T
        outcome = Outcome(stepped, 0.1 * shown * stepped, no, last, no, [])
        writer.append(frames, *behaviour.act(seen, first), outcome)
    return cast(Chunk, writer.flush())


def _batch(plan: Plan, chunk: Chunk, rows: EpisodeRows) -> Batch:
    windows = plan.agent.data_spec.rule.windows(chunk)
    row, length, reward, discount = (
        np.resize(one, plan.config.learner.batch_size) for one in windows
    )
    numbers = np.stack([reward, discount, np.ones_like(reward)]).astype(np.float32)
    extras = {name: values[row] for name, values in under(EXTRAS, chunk.columns).items()}
    now, then, recorded = (
        as_tensors(one, CPU)
        for one in (rows.observation(row), rows.observation(row + length), extras)
    )
    reward_, discount_, importance = torch.from_numpy(numbers)
    return Batch(
        now, then, torch.from_numpy(chunk.action[row]), reward_, discount_, importance, recorded
    )
