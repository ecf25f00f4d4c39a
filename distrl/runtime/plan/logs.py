"""What a plan needs for logs."""

import math
from dataclasses import replace
from typing import Any

from distrl import registry
from distrl.config.data import IN_PYTHON, DataSettings
from distrl.config.settings import Config, EvalSettings, dotted
from distrl.envs.recipe import EnvRecipe
from distrl.envs.source import EnvSource
from distrl.envs.spaces.codec import Codec
from distrl.envs.trial.probe import Probe
from distrl.errors import InputError
from distrl.replay.flow.logs import LogsControl
from distrl.replay.kinds.transitions import Transitions
from distrl.replay.logs import Split
from distrl.replay.shard import BYTES_PER_SLOT
from distrl.runtime.plan.sizes import BYTES_PER_ROW
from distrl.runtime.plan.specs import Data, Plan
from distrl.storage.logs.reading import read_logs

_IN_UPDATES = {"stop.steps": "stop.updates", "stop.episodes": "stop.updates"}
_IN_UPDATES["eval.every_steps"] = "eval.every_updates"
_OF_ENVS = ("cases", "baseline", "at_most", "metric", "mode", "epsilon", "env")


def settled(config: Config, table: Any, has_env: bool) -> Config:
    """Raises `InputError` for settings that make no sense with these logs, or without any."""
    if table is not None:
        config = _changed(config, "data", path=IN_PYTHON)
    data, name = config.data, config.agent.name
    if data.path is None:
        if name in registry.OFFLINE:
            raise InputError(f"{name} learns from logs. Set data.path, and name their columns.")
        if data.share or (data != DataSettings() and config.replay.prefill is None):
            raise InputError("data has settings, but no data.path. Set that, or remove them.")
    elif config.replay.prefill is not None:
        raise InputError("data.path and replay.prefill both give logs. Keep one.")
    elif not config.is_offline and not has_env:
        raise InputError("data.share mixes the logs with an env's steps. Set env.id, or remove it.")
    if not config.is_offline:
        if name in registry.OFFLINE:
            raise InputError(f"{name} never explores. For data.share, use dqn or sac.")
        if config.eval.every_updates != EvalSettings().every_updates:
            raise InputError("eval.every_updates is for a run on logs alone. Set eval.every_steps.")
        return config
    if name in registry.BUILT_IN and name not in registry.OFFLINE:
        raise InputError(
            f"{name} must try its own actions, and from logs alone it values those that they lack "
            "too highly. Use iql or bc; or train in an env, with env.id and data.share=0.5."
        )
    _require_offline(config, has_env)
    return _changed(_changed(config, "stop", steps=None), "eval", every_steps=None)


def loaded(config: Config, table: Any, codec: Codec | None) -> Data:
    stack = 1 if config.env.frame_stack == "auto" else config.env.frame_stack
    if codec is not None and codec.players:
        raise InputError("logs hold the steps of one player, and the env has several.")
    found = read_logs(config.data.path if table is None else table, config.data, codec, stack)
    split = found.logs.split(config.data.held_out) if config.is_offline else Split(found.logs, None)
    return Data(found, split, has_env=codec is not None)


def without_env(config: Config, data: Data) -> Probe:
    """What the logs show, in place of the trial of an env."""
    logs, codec, source = data.loaded.logs, data.loaded.codec, EnvSource(config.env, _no_env)
    path = str(config.data.path)
    source.name = "a table" if path == IN_PYTHON else path.rpartition("/")[2]
    frames = logs.chunk(0, 64).plain_frames()
    return Probe(EnvRecipe(source, codec), "", f"{codec.actions.kind} actions", frames, 0)


def with_logs(plan: Plan, data: Data | None) -> Plan:
    """They get a shard of their own, which never evicts and is never saved."""
    if data is None:
        return plan
    _require_fitting_agent(plan)
    config, spec, logs = plan.config, plan.coordinator.flow.spec, data.split.training
    shards = 1 if config.is_offline else spec.shards + 1
    spec = replace(spec, shards=shards, logs_share=config.data.share or 1.0, logs_steps=logs.steps)
    rows, cache = len(logs.layout.source), plan.learner.cache
    assert cache is not None
    ring = max(0 if config.is_offline else cache.rows, math.ceil(1.05 * rows) + 1024)
    cache = replace(cache, shards=shards, capacity=max(cache.capacity, logs.steps), rows=ring)
    memory = rows * (plan.env.recipe.codec.frame_bytes + BYTES_PER_ROW + BYTES_PER_SLOT)
    plan = replace(
        plan, data=data, learner=replace(plan.learner, cache=cache, logs_shard=shards - 1)
    )
    if not config.is_offline:
        coordinator = replace(plan.coordinator, flow=plan.agent.data.flow(spec))
        return replace(plan, coordinator=coordinator, replay_memory=memory + plan.replay_memory)
    coordinator = replace(
        plan.coordinator,
        actors=0,
        flow=LogsControl(spec, config.budget or 2**62, config.eval_period),
        eval=config.eval.model_copy(update={"every_steps": config.eval_period}),
        stop=config.stop.model_copy(update={"steps": config.budget}),
        actor_evaluates=False,
    )
    evaluator = plan.evaluator and replace(
        plan.evaluator,
        envs=plan.evaluator.envs * data.has_env,
        actor_index=0,
        is_offline=True,
        held_out=data.split.held_out,
    )
    return replace(
        plan,
        coordinator=coordinator,
        actor=replace(plan.actor, lends_envs=False),
        learner=replace(plan.learner, rollout_updates=math.inf),
        evaluator=evaluator,
        replay_memory=memory,
        replay_disk=0,
    )


def _require_offline(config: Config, has_env: bool) -> None:
    plain = dotted(config.plain())
    for key, other in _IN_UPDATES.items():
        if plain[key] is not None and key in config.origin.given:
            raise InputError(f"a run on logs alone takes no steps. In place of {key}, set {other}.")
    if not (config.stop.updates or config.stop.seconds):
        raise InputError("a run on logs alone needs a budget. Set stop.updates, such as 50000.")
    for key in () if has_env else _OF_ENVS:
        if getattr(config.eval, key) != getattr(EvalSettings(), key):
            raise InputError(f"eval.{key} is for episodes in an env. Set env.id, or remove it.")


def _require_fitting_agent(plan: Plan) -> None:
    name = plan.config.agent.name
    if not isinstance(plan.agent.data, Transitions) or plan.actor.layout.n_step is None:
        raise InputError(
            f"{name} does not learn from replayed transitions alone, so it cannot use data.path. "
            "Use iql or bc; or with data.share, dqn, iqn, sac, xqc or naf."
        )
    if plan.footprint.extras_bytes:
        raise InputError(f"{name} records extras or info with its steps, which the logs lack.")
    if plan.config.is_offline and plan.config.replay.hindsight:
        raise InputError(
            "replay.hindsight copies what actors play, and here none does. Set it to 0."
        )


def _changed(config: Config, section: str, **values: Any) -> Config:
    return config.model_copy(update={section: getattr(config, section).model_copy(update=values)})


def _no_env() -> None:
    raise InputError("this run has logs, and no env.")
