"""`replay.prefill`: demonstrations that a run has before its first step."""

import dataclasses
from pathlib import Path
from typing import cast

import numpy as np

from distrl import seeds
from distrl.agent.builder import EpisodeTrainer, Model
from distrl.errors import InputError
from distrl.networks.devices import as_tensor, torch_state
from distrl.replay.chunk import Chunk
from distrl.replay.episodes import EpisodeRows
from distrl.runtime.plan import Plan
from distrl.storage.checkpoints.manager import Checkpoint
from distrl.storage.transitions.reading import TransitionFile
from distrl.storage.transitions.stitching import stitched

ROWS_AT_ONCE = 256


def prefilled(plan: Plan, start: Checkpoint) -> Checkpoint:
    """Gives them to the replay and, if the agent takes whole episodes, to its model."""
    settings, data_spec = plan.config.replay, plan.agent.data_spec
    is_new = start.coordinator is None
    if settings.prefill is None or start.replay or not (is_new or data_spec.replay):
        return start
    if data_spec.rounds:
        raise InputError(
            f"{plan.config.agent.name} learns only from its own steps, so it cannot use "
            "replay.prefill. Remove that, or use another agent."
        )
    if plan.footprint.extras_bytes or data_spec.sequences:
        raise InputError(
            "this agent's policy records extras or its state with its steps, "
            "which demonstrations lack. "
            "Remove replay.prefill."
        )
    try:
        file = TransitionFile(Path(settings.prefill), plan.env.recipe.codec)
        if data_spec.replay and file.rows > settings.capacity:
            raise InputError(f"it has {file.rows:,} rows. Raise replay.capacity to hold them.")
        chunks = [chunk.repacked(plan.actor.layout.packed) for chunk in file.chunks()]
    except InputError as error:
        raise InputError(f"replay.prefill is {settings.prefill}: {error}") from None
    if data_spec.queue:
        start, chunks = _taught(plan, start, chunks)
    if not data_spec.replay:
        return start
    # No value is known yet. Each is drawn soon, and then gets its own priority.
    most = 1 if plan.config.agent.reward_scale == "auto" else None
    masses = [
        np.abs(data_spec.rule.windows(chunk).reward).clip(1, most) ** settings.alpha
        for chunk in chunks
    ]
    return dataclasses.replace(start, demonstrations=list(zip(chunks, masses, strict=True)))


def _taught(plan: Plan, start: Checkpoint, chunks: list[Chunk]) -> tuple[Checkpoint, list[Chunk]]:
    agent, stack, is_new = plan.agent, plan.env.recipe.codec.stack, start.coordinator is None
    rule, rng = agent.data_spec.rule, seeds.stream(plan.config.seed, seeds.Role.LEARNER, index=1)
    with torch_state(threads=1, seed=seeds.draw_seed(rng)):
        model = agent.model()
        if start.learner is not None:
            model.load_state_dict(start.learner["model"])
        else:
            for chunk in chunks:
                seen = EpisodeRows([chunk], rule, stack).observation(chunk.owned.nonzero()[0])
                model.observe({key: as_tensor(values) for key, values in seen.items()})
        if is_new:
            recorded = [_with_columns(plan, model, chunk, rng) for chunk in chunks]
            trainer = cast(EpisodeTrainer, agent.trainer(model))
            trainer.learn(EpisodeRows([stitched(recorded, stack)], rule, stack), 0)
            start = dataclasses.replace(start, learner={"model": model.state_dict()})
        if name := rule.bootstrap:
            recorded = [_with_columns(plan, model, chunk, rng) for chunk in chunks]
            chunks = [
                dataclasses.replace(chunk, columns={name: chunk.columns[name]})
                for chunk in recorded
            ]
    return start, chunks


def _with_columns(plan: Plan, model: Model, chunk: Chunk, rng: np.random.Generator) -> Chunk:
    """Those that an actor would have recorded, had it seen these observations."""
    episodes = EpisodeRows([chunk], plan.agent.data_spec.rule, plan.env.recipe.codec.stack)
    recorded = []
    for rows in np.array_split(np.arange(len(chunk.owned)), 1 + len(chunk.owned) // ROWS_AT_ONCE):
        behaviour = plan.agent.behaviour(model, len(rows), rng)
        recorded.append(behaviour.act(episodes.observation(rows), np.ones(len(rows), bool)).columns)
    columns = {name: np.concatenate([one[name] for one in recorded]) for name in recorded[0]}
    return dataclasses.replace(chunk, columns=columns)
