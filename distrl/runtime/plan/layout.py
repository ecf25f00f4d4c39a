"""Deciding every `auto`."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from distrl import registry
from distrl.agent.algorithm import AgentSpec
from distrl.agent.builder import Builder
from distrl.agent.model import Footprint
from distrl.config import usercode
from distrl.config.entries import Overrides, Source
from distrl.config.settings import Config
from distrl.envs import catalog
from distrl.envs.eval_envs import Rules
from distrl.envs.goals import Hindsight
from distrl.envs.players.games import Side
from distrl.envs.spaces.codec import Codec
from distrl.envs.trial.probe import Probe
from distrl.errors import InputError
from distrl.networks import graphs
from distrl.networks.devices import torch_state
from distrl.policies.baselines import Baseline
from distrl.policies.opponents import Opponent
from distrl.replay.flow.control import FlowSpec
from distrl.roles.actor import ActorSpec
from distrl.roles.coordinator.coordinator import CoordinatorSpec
from distrl.roles.evaluator import EvaluatorSpec
from distrl.roles.learner import rehearsal
from distrl.roles.learner.placement import LearnerSpec, batches_per_call
from distrl.roles.shares import EnvShares
from distrl.runtime.plan import logs
from distrl.runtime.plan.earlier import starts_offline, with_exploration
from distrl.runtime.plan.envs import (
    env_shares,
    eval_envs,
    eval_recipe_of,
    lends_envs,
    require_instances,
    tried,
    with_vector_size,
)
from distrl.runtime.plan.hardware import (
    GPU_BYTES_PER_ACTOR,
    actors_on_gpu,
    cpu_threads,
    learner_device,
    require_named_devices,
    this_machine,
)
from distrl.runtime.plan.players import with_opponents, without_unused_state
from distrl.runtime.plan.resources import check_disk, check_memory, check_more_actors
from distrl.runtime.plan.sizes import cache_spec, replay_bytes
from distrl.runtime.plan.specs import Data, Hardware, Plan

ACTORS_PER_SHARD = 64
WAITING_ENVS_EACH = 64
"""One actor keeps so many envs going, if each waits in a process of its own."""
FRAMES_TO_COMPARE = 8
SMALLEST_PACKED_IMAGE = 1024
"""Bytes. Smaller images cost more to unpack than they cost to keep."""


def make_plan(
    source: Source, overrides: Overrides = (), env: catalog.EnvFactory | None = None
) -> Plan:
    return plan_for(registry.read_config(source, overrides), env)


def plan_for(
    config: Config,
    env: catalog.EnvFactory | None = None,
    kind: registry.AgentClass = None,
    cores: int | None = None,
    table: Any = None,
) -> Plan:
    """Raises `InputError` for whatever would stop the run and can be known without starting it.

    `cores` is the run's share of this machine, if that is not all of it. `table` holds logs.
    """
    if env is not None:
        named = config.env.model_copy(update={"id": usercode.name_of(env)})
        config = config.model_copy(update={"env": named})
    has_env = env is not None or config.env.id is not None
    config, hardware = logs.settled(config, table, has_env), this_machine(config, cores)
    require_named_devices(config, hardware)
    if has_env or not config.is_offline:
        found = tried(config, hardware, env, kind)
        data = None if config.data.path is None else logs.loaded(config, table, found.recipe.codec)
    else:
        found = logs.without_env(config, data := logs.loaded(config, table, None))
    recipe = dataclasses.replace(
        found.recipe, max_restarts=config.max_restarts, in_lockstep=config.runtime == "inline"
    )
    spec = AgentSpec(
        config.agent, config.network, recipe.codec, config.learner, config.eval.at_most
    )
    agent = registry.build(spec, kind, recipe.source.name, found.action_space)
    found = without_unused_state(config, dataclasses.replace(found, recipe=recipe), agent)
    if found.recipe is not recipe:
        recipe, spec = found.recipe, spec._replace(codec=found.recipe.codec)
        agent = agent.with_spec(spec)
    if (continued := with_exploration(config, agent)) is not config:
        config, agent = continued, agent.with_spec(spec._replace(settings=continued.agent))
    footprint = _footprint(agent, found)
    if recipe.source.vector_size:
        config = with_vector_size(config, recipe.source, agent)
    if config.eval.env and config.eval_period:
        found = dataclasses.replace(found, eval_recipe=eval_recipe_of(config, recipe))
    baseline = _baseline(config, recipe.codec)
    return _lay_out(config, hardware, found, agent, footprint, baseline, data)


def _baseline(config: Config, codec: Codec) -> Callable[[], Rules | Side] | None:
    if config.eval.baseline is None:
        return None
    with usercode.noting_files():
        if codec.players:
            return Opponent.of(config.eval.baseline, codec, "eval.baseline")
        return Baseline.of(config.eval.baseline, codec)


def with_on_eval(plan: Plan) -> Plan:
    if plan.evaluator is None:
        raise InputError("on_eval needs evaluations, and eval.every_steps is null. Set it.")
    return dataclasses.replace(
        plan, coordinator=dataclasses.replace(plan.coordinator, has_on_eval=True)
    )


def _footprint(agent: Builder, env: Probe) -> Footprint:
    """It acts once, to see what the policy records."""
    with torch_state(threads=1, seed=0):
        behaviour = rehearsal.behaviour_of(agent, agent.model())
        _, columns = rehearsal.acted(agent, behaviour, env.frames, 0)
    nbytes = agent.data.recorded_bytes({name: values[0] for name, values in columns.items()})
    return behaviour.model.footprint()._replace(extras_bytes=nbytes)


def fitted(plan: Plan, cluster: Hardware) -> Plan:
    """Decides each `auto` again, for a cluster that has been joined."""
    baseline = plan.evaluator.baseline if plan.evaluator else None
    anew = _lay_out(plan.config, cluster, plan.env, plan.agent, plan.footprint, baseline, plan.data)
    return with_on_eval(anew) if plan.coordinator.has_on_eval else anew


def scaled(plan: Plan, actors: int) -> Plan:
    """The plan of a live run, with another number of actors like those that it has."""
    if plan.config.is_offline:
        raise InputError("a run on logs alone has no actors.")
    if plan.config.runtime == "inline":
        raise InputError(
            "an inline run has one process. Stop it, and resume it with runtime=ray "
            f"actors.count={actors}."
        )
    if plan.config.env.exclusive and actors != 1:
        raise InputError("this run's env is exclusive, so it can have only one actor.")
    if not plan.hardware.is_cluster:
        check_more_actors(actors - plan.coordinator.actors)
    shares = plan.actor.shares
    spare = plan.evaluator.envs - 1 if plan.evaluator else 0
    require_instances(plan.config, sum(map(shares.of, range(actors))) + spare)
    counts = {"count": actors, "envs_each": shares.most}
    if shares.envs % shares.actors:  # So that a resume has as many envs.
        counts = {"count": actors, "envs_total": sum(map(shares.of, range(actors)))}
    config = plan.config.model_copy(update={"actors": plan.config.actors.model_copy(update=counts)})
    coordinator = dataclasses.replace(plan.coordinator, actors=actors)
    return dataclasses.replace(plan, config=config, coordinator=coordinator)


def _lay_out(
    config: Config,
    hardware: Hardware,
    found: Probe,
    agent: Builder,
    footprint: Footprint,
    baseline: Callable[[], Rules | Side] | None,
    data: Data | None,
) -> Plan:
    shares = env_shares(config, hardware)
    if found.recipe.in_processes and found.recipe.waiting_seconds and not hardware.is_cluster:
        shares = env_shares(config, hardware, math.ceil(shares.envs / WAITING_ENVS_EACH))
    plan = _with_shares(config, hardware, found, agent, footprint, shares)
    while (
        fewer := env_shares(config, hardware, actors_on_gpu(plan))
    ).actors < plan.coordinator.actors:
        plan = _with_shares(config, hardware, found, agent, footprint, fewer)
    plan = logs.with_logs(plan, data)
    if not hardware.is_cluster:
        check_memory(plan)
    check_disk(plan)
    evaluator = plan.evaluator and dataclasses.replace(plan.evaluator, baseline=baseline)
    return with_opponents(dataclasses.replace(plan, evaluator=evaluator))


def _with_shares(
    config: Config,
    hardware: Hardware,
    found: Probe,
    agent: Builder,
    footprint: Footprint,
    shares: EnvShares,
) -> Plan:
    recipe, codec = found.recipe, found.recipe.codec
    actors, envs_each = shares.actors, shares.most
    item = footprint._replace(multiplications=footprint.multiplications * agent.data.steps_each)
    device, why_device = learner_device(config, hardware, item)
    _require_fitting_settings(config, agent, device, why_device)
    # Actors share the learner's GPU, if it has one.
    acting_device: str = config.actors.device if footprint.multiplications else "cpu"
    acting_device = device if "cpu" not in (device, acting_device) else acting_device
    flow = _flow(config, agent, shares, device)
    coordinator = CoordinatorSpec(
        actors,
        shares,
        agent.data.flow(flow),
        config.eval,
        config.stop,
        config.env.exclusive,
        config.checkpoint.snapshot_every_steps,
        env=config.env.model_copy(update={"kwargs": {}, "wrappers": []}),
        evaluates_first=starts_offline(config),
    )
    layout = agent.data.layout(codec.stack, _packed_keys(config, codec))
    layout = dataclasses.replace(layout, copies=config.replay.hindsight)
    hindsight = Hindsight(layout.copies, agent.rule.n_step) if layout.copies else None
    memory, disk, cache = 0, 0, None
    if flow.shards:
        memory, disk = replay_bytes(
            found, layout, flow, envs_each, footprint.extras_bytes, config.runtime
        )
        cache = cache_spec(codec, layout, flow, envs_each)
    has_room_for_more = recipe.source.is_vector or recipe.source.is_stock or codec.players
    shares_gpu = acting_device != "cpu" and config.runtime == "ray" and not hardware.is_cluster
    evaluator = EvaluatorSpec(
        agent,
        found.eval_recipe or recipe,
        eval_envs(config, found.eval_recipe or recipe, shares),
        actors,
        config.eval,
        config.seed,
        acting_device,
    )
    return Plan(
        config,
        hardware,
        found,
        agent,
        footprint,
        coordinator,
        ActorSpec(
            agent,
            dataclasses.replace(recipe, hindsight=hindsight, recorded=tuple(agent.data.info)),
            shares,
            layout,
            config.replay.priority_epsilon,
            # An actor's hardware may lack what the learner's has.
            "fp32" if config.learner.precision == "fp32" else "auto",
            config.seed,
            evaluator.actor_index if config.eval_period else None,
            acting_device,
            lends_envs(config, actors) and (config.env.exclusive or not has_room_for_more),
        ),
        LearnerSpec(
            agent,
            config.learner,
            config.replay,
            device,
            why_device,
            cpu_threads(config, hardware, actors, item),
            cache,
            config.seed,
            {key: frames[-FRAMES_TO_COMPARE:] for key, frames in found.frames.items()},
            (actors + 1) * GPU_BYTES_PER_ACTOR if shares_gpu else 0,
            actors
            * flow.rollout_steps
            * (config.replay.samples_per_insert or math.inf)
            / flow.batch_size,
        ),
        evaluator if config.eval_period else None,
        memory,
        disk,
    )


def _require_fitting_settings(config: Config, agent: Builder, device: str, why_device: str) -> None:
    name, settings = config.agent.name, config.learner
    agent.check_settings()
    for key in ("cases", "baseline"):
        if getattr(config.eval, key) and config.eval_period is None:
            raise InputError(f"eval.{key} needs evaluations, and eval.every_steps is null. Set it.")
    if config.eval.epsilon == 1 and config.eval_period:
        raise InputError("eval.epsilon is 1, so no policy would be evaluated. Set it below 1.")
    if settings.cuda_graph is True and agent.why_eager:
        raise InputError(
            f"learner.cuda_graph is true, but the update of {name} cannot be captured: "
            f"{agent.why_eager}. Set it to auto."
        )
    if settings.cuda_graph is True and device.partition(":")[0] not in graphs.KINDS:
        raise InputError(
            f"learner.cuda_graph is true, which needs a GPU, and {why_device}. Set it to auto."
        )
    if config.eval.actions == "sampled" and not registry.blank_model(agent).can_sample:
        raise InputError(
            f"eval.actions is sampled, and the policy of {name} has no distribution to draw from. "
            "Set it to auto, or use ppo or reinforce."
        )


def _flow(config: Config, agent: Builder, shares: EnvShares, device: str) -> FlowSpec:
    rollout_steps, codec = config.actors.sync_every_steps, agent.spec.codec
    shards = config.replay.shards if agent.items else 0
    if rollout_steps == "auto":
        # A stack's overlap is stored with every chunk, so longer runs of steps pay.
        rollout_steps = max(128, shares.most * (32 if codec.stack == 1 else 64))
        rollout_steps = 1 if config.env.exclusive else rollout_steps
    # The learner asks for more once it has a device cache.
    batches = batches_per_call(agent, config.learner, device, cache=False)
    if shards == "auto":
        shards = math.ceil(shares.actors / ACTORS_PER_SHARD)
    agent.data.check(config, shards)
    size, is_parallel = config.learner.batch_size * agent.data.steps_each, config.runtime == "ray"
    return FlowSpec(config.replay, shards, rollout_steps, size, batches, shares.mean, is_parallel)


def _packed_keys(config: Config, codec: Codec) -> frozenset[str]:
    return frozenset(
        part.key
        for part in codec.parts
        if config.replay.storage == "disk"
        or (part.kind == "image" and part.nbytes >= SMALLEST_PACKED_IMAGE)
    )
