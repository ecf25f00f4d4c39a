"""`replay.prefill`: demonstrations that a run has before its first step."""

import dataclasses
import math

import numpy as np

from distrl import seeds
from distrl.agent.acting import ActingModel
from distrl.agent.model import observe
from distrl.errors import InputError
from distrl.networks.devices import as_tensor, torch_state
from distrl.replay.chunk import Chunk
from distrl.replay.queued import EpisodeRows
from distrl.runtime.plan import Plan
from distrl.storage.checkpoints.manager import Checkpoint
from distrl.storage.logs.reading import read_demonstrations
from distrl.storage.transitions.stitching import stitched

ROWS_AT_ONCE = 256


def prefilled(plan: Plan, start: Checkpoint) -> Checkpoint:
    """Gives them to the replay and, if the agent takes whole episodes, to its model."""
    settings, has_replay = plan.config.replay, plan.agent.items is not None
    is_new = start.coordinator is None
    if settings.prefill is None or start.replay or not (is_new or has_replay):
        return start
    if plan.footprint.extras_bytes or plan.agent.data.records_state:
        raise InputError(
            "this agent records extras, info or its state with its steps, which demonstrations "
            "lack. Remove replay.prefill."
        )
    most = settings.capacity if has_replay else math.inf
    found = read_demonstrations(settings.prefill, plan.config.data, plan.env.recipe.codec, most)
    chunks = [chunk.repacked(plan.actor.layout.packed) for chunk in found]
    if plan.actor.layout.n_step is None:
        start, chunks = _taught(plan, start, chunks)
    if not has_replay:
        return start
    # No value is known yet. Each is drawn soon, and then gets its own priority.
    highest = 1 if plan.config.agent.reward_scale == "auto" else None
    masses = [
        np.abs(plan.agent.rule.windows(chunk).reward).clip(1, highest) ** settings.alpha
        for chunk in chunks
    ]
    return dataclasses.replace(start, demonstrations=list(zip(chunks, masses, strict=True)))


def _taught(plan: Plan, start: Checkpoint, chunks: list[Chunk]) -> tuple[Checkpoint, list[Chunk]]:
    agent, stack, is_new = plan.agent, plan.env.recipe.codec.stack, start.coordinator is None
    rule, rng = agent.rule, seeds.stream(plan.config.seed, seeds.Role.LEARNER, index=1)
    with torch_state(threads=1, seed=seeds.draw_seed(rng)):
        model = agent.model()
        if start.learner is not None:
            model.load_state_dict(start.learner["model"])
        else:
            for chunk in chunks:
                seen = EpisodeRows([chunk], rule, stack).observation(chunk.owned.nonzero()[0])
                observe(model.module, {key: as_tensor(values) for key, values in seen.items()})
        if is_new:
            recorded = [_with_columns(plan, model, chunk, rng) for chunk in chunks]
            trainer = agent.trainer(model)
            for batch in trainer.batches(EpisodeRows([stitched(recorded, stack)], rule, stack), 0):
                trainer.update(batch, 0)
            start = dataclasses.replace(start, learner={"model": model.state_dict()})
        if name := rule.bootstrap:
            recorded = [_with_columns(plan, model, chunk, rng) for chunk in chunks]
            chunks = [
                dataclasses.replace(chunk, columns={name: chunk.columns[name]})
                for chunk in recorded
            ]
    return start, chunks


def _with_columns(plan: Plan, model: ActingModel, chunk: Chunk, rng: np.random.Generator) -> Chunk:
    """Those that an actor would have recorded, had it seen these observations."""
    episodes = EpisodeRows([chunk], plan.agent.rule, plan.env.recipe.codec.stack)
    recorded = []
    for rows in np.array_split(np.arange(len(chunk.owned)), 1 + len(chunk.owned) // ROWS_AT_ONCE):
        behaviour = plan.agent.behaviour(model, len(rows), rng)
        recorded.append(behaviour.act(episodes.observation(rows), np.ones(len(rows), bool))[1])
    columns = {name: np.concatenate([one[name] for one in recorded]) for name in recorded[0]}
    return dataclasses.replace(chunk, columns=columns)
