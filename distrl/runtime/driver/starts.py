"""What a run starts from: nothing, another policy's weights, or a checkpoint of its own."""

import dataclasses
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from distrl import registry
from distrl.arrays import Array
from distrl.config import references
from distrl.envs.spaces.codec import Codec
from distrl.errors import InputError
from distrl.policies.policy_file import read_policy
from distrl.replay.reward_scale import BUFFER, RewardScale
from distrl.runtime.driver import changes
from distrl.runtime.driver.prefill import prefilled
from distrl.runtime.plan import Plan
from distrl.storage import migrations
from distrl.storage.checkpoints.manager import Checkpoint, CheckpointManager


def first_checkpoint(plan: Plan) -> Checkpoint:
    """For a run that has none."""
    return prefilled(plan, _first_weights(plan))


def _first_weights(plan: Plan) -> Checkpoint:
    """Of `init_from` only arrays are read, so no code is imported."""
    if plan.config.init_from is None:
        return Checkpoint()
    references.require_whole(plan.config.init_from, "init_from")
    try:
        _, header, arrays, _ = read_policy(plan.config.init_from)
    except InputError as error:
        raise InputError(f"init_from: {error}") from None
    remedy, settings = "Give a policy with the same agent, network and spaces.", plan.config.agent
    agent = found if isinstance(found := header.get("agent"), dict) else {}
    if agent.get("name") == "iql" and settings.name in ("dqn", "sac"):
        # It has all their networks, under the same names.
        wanted = {*registry.blank_model(plan.agent).state_dict(), BUFFER}
        arrays = {name: one for name, one in arrays.items() if name in wanted}
        agent = agent | {"name": settings.name}
    # A user's agent may start from any other whose weights fit, such as the one that it extends.
    if agent.get("name") != settings.name and ":" not in f"{agent.get('name')}{settings.name}":
        raise InputError(f"init_from is not a policy of {settings.name}. {remedy}")
    if settings.reward_scale == "auto" and isinstance(scale := agent.get("reward_scale"), float):
        arrays, agent = _with_scale(arrays, scale), agent | {"reward_scale": "auto"}
    for name in settings.model_dump(include=set(settings.fixed) - {"name"}):
        if agent.get(name) != settings.model_dump(mode="json")[name]:
            raise InputError(
                f"init_from was trained with agent.{name}={json.dumps(agent.get(name))}. "
                "Set the same for this run."
            )
    try:
        codec = Codec.from_json(header.get("codec"))
        is_alike = codec == plan.env.recipe.codec or _stands_for(codec, plan.env.recipe.codec)
        if codec.table and not plan.env.recipe.codec.table:
            remedy = "Train it on the logs again, with this env.id set."
    except ValueError:
        is_alike = False
    if not is_alike:
        raise InputError(f"init_from has other spaces, masks or preprocessing. {remedy}")
    if misfit := _misfit(plan, arrays):
        raise InputError(f"the weights of init_from do not fit this run: {misfit}. {remedy}")
    return Checkpoint(learner={"model": arrays})


def _stands_for(logged: Codec, env: Codec) -> bool:
    """Whether a table's columns are an env's own vector and actions, to the ends of their range."""
    if not logged.table or env.table or env.mask_source or logged.stack != env.stack:
        return False
    shapes = [[(one.kind, one.shape) for one in codec.parts] for codec in (logged, env)]
    theirs, ours = logged.actions, env.actions
    if shapes[0] != shapes[1] or (theirs.kind, theirs.size) != (ours.kind, ours.size):
        return False
    if ours.kind == "discrete" or theirs.kind == "discrete":
        return all(logged.action_name(one) == env.action_name(one) for one in range(ours.size))
    ends = np.array([theirs.low, theirs.high]) - [ours.low, ours.high]
    return bool((np.abs(ends) <= 0.01 * np.subtract(ours.high, ours.low)).all())


def _with_scale(arrays: dict[str, Array], scale: float) -> dict[str, Array]:
    """A policy's fixed scale, as the automatic one. Dictionaries then hold the env's own units."""
    values = {
        k: v / scale for k, v in arrays.items() if re.fullmatch(r"dictionaries/\d+/values", k)
    }
    return arrays | values | {BUFFER: np.array(RewardScale(scale), float)}


def latest_checkpoint(
    plan: Plan, run_dir: Path, warn: Callable[[str], None], keeps_scores: bool = True
) -> Checkpoint:
    """Raises `InputError` if the plan cannot go on from it."""
    checkpoint = CheckpointManager(run_dir, warn).newest()
    if checkpoint is None:
        return first_checkpoint(plan)
    remedy = "Leave it as it was, or start a new run."
    if plan.config.is_offline != checkpoint.run.get("is_offline", False):
        raise InputError(
            "a run on logs alone cannot become one in an env, nor the reverse. Start a new run "
            "with init_from."
        )
    if plan.data and checkpoint.run.get("logs") not in (None, plan.data.loaded.logs.checksum):
        raise InputError(
            "the logs, or how they are read, differ from those that this run has learned from. "
            "Restore them, or start a new run with init_from."
        )
    if Codec.from_json(checkpoint.run["codec"]) != plan.env.recipe.codec:
        raise InputError(
            f"the env's spaces, masks or preprocessing differ from the checkpoint's. {remedy}"
        )
    if (keys := checkpoint.run.get("info", [])) != sorted(plan.agent.data.info):
        raise InputError(
            f"the agent has learned from the keys {keys} of info, and now asks for "
            f"{sorted(plan.agent.data.info)}. Leave them as they were, or start a new run with "
            "init_from."
        )
    states = migrations.checkpoint_states(
        checkpoint.format_version,
        plan.config.agent.name,
        {role: getattr(checkpoint, role) for role in ("coordinator", "learner", "run")},
        lambda: registry.blank_model(plan.agent).module,
    )
    checkpoint = dataclasses.replace(checkpoint, **states)
    if misfit := _misfit(plan, states["learner"]["model"]):
        raise InputError(f"a setting changes the network, so the checkpoint {misfit}. {remedy}")
    scores = states["coordinator"]["scores"]
    afresh: dict[str, Any] = {"score": None, "confirmed": None, "latest": [], "latest_info": []}
    if scores["evaluates"] != (plan.evaluator is not None):  # These cannot be compared.
        scores |= afresh
    if not keeps_scores or changes.has_retired_scores(run_dir, checkpoint):
        scores |= afresh | {"info_flags": {}, "random": [], "longest": [0, 0.0]}
    return prefilled(plan, checkpoint)


def _misfit(plan: Plan, arrays: dict[str, Array]) -> str | None:
    try:
        registry.loaded_model(plan.agent, arrays)
    except registry.Misfit as error:
        return f"fails to load ({str(error).splitlines()[-1].strip():.200})"
    return None
