"""Trying the env, and deciding how many of it each process has."""

import dataclasses
import math

from distrl import registry
from distrl.agent.builder import Builder
from distrl.config import usercode
from distrl.config.settings import Config, EvalSettings
from distrl.envs import catalog
from distrl.envs.recipe import EnvRecipe
from distrl.envs.source import EnvSource
from distrl.envs.spaces.reading import kinds_of
from distrl.envs.trial.probe import Probe, probe
from distrl.errors import InputError
from distrl.roles.shares import EnvShares
from distrl.runtime.plan.earlier import earlier_codec
from distrl.runtime.plan.specs import Hardware
from distrl.runtime.signals import watching_envs

SLOW_START = 0.5
"""Seconds to make an env, beyond which evaluation does with one."""


def tried(
    config: Config, hardware: Hardware, env: catalog.EnvFactory | None, kind: registry.AgentClass
) -> Probe:
    shares = env_shares(config, hardware)
    actors, envs_each = shares.actors, shares.most
    # What `auto` comes to on a cluster is not known yet.
    is_known = not hardware.is_cluster or config.actors.envs_each != "auto" or config.env.exclusive
    in_company = (
        envs_each > 1
        or not is_known
        or (
            config.runtime == "inline"
            and (actors > 1 or bool(config.eval_period and not lends_envs(config, actors)))
        )
    )
    kinds, stepping = tuple(registry.find(config.agent.name, kind).actions), config.actors.stepping
    alone = None if config.env.exclusive else "serial"

    with watching_envs(config.step_timeout) as watch, usercode.noting_files():
        return probe(
            EnvSource(config.env, env, earlier_codec(config)),
            config.seed,
            watch,
            kinds=kinds,
            in_company=in_company,
            stepping=stepping if shares.envs > 1 or stepping == "processes" else alone,
            is_inline=config.runtime == "inline",
            relabels=config.replay.hindsight > 0,
            scoring=EvalSettings(at_most=config.eval.at_most) if config.eval.env else config.eval,
            named_teams=None if config.players.teams == "auto" else config.players.teams,
        )


def with_vector_size(config: Config, source: EnvSource, agent: Builder) -> Config:
    """An actor has one vector env, which here decides for itself how many envs it holds."""
    size = source.vector_size
    if source.why_no_vector(agent.data.layout().n_step is None) or config.replay.hindsight:
        return config
    if config.actors.envs_each not in ("auto", size):
        raise InputError(
            f"actors.envs_each is {config.actors.envs_each}, and the vector env has {size} envs. "
            "Set actors.envs_each=auto, or give the env's factory a num_envs parameter."
        )
    return config.model_copy(
        update={"actors": config.actors.model_copy(update={"envs_each": size})}
    )


def eval_recipe_of(config: Config, training: EnvRecipe) -> EnvRecipe:
    factory = None if config.eval.env.id else training.source.factory
    try:
        with watching_envs(config.step_timeout) as watch, usercode.noting_files():
            source = EnvSource(config.eval.env.over(config.env), factory, training.codec)
            kinds = kinds_of(training.codec)
            found = probe(source, config.seed, watch, kinds=kinds, scoring=config.eval).recipe
    except InputError as error:
        raise InputError(f"eval.env: {error}") from None
    if found.codec != training.codec:
        raise InputError(
            "eval.env gives other spaces or masks than the training env has, so the policy cannot "
            "act in it. Make them the same."
        )
    return dataclasses.replace(
        found,
        max_restarts=training.max_restarts,
        in_processes=training.in_processes and not source.is_vector,
        in_lockstep=training.in_lockstep,
    )


def lends_envs(config: Config, actors: int) -> bool:
    """Whether the evaluator plays in the actor's envs, since its own would be too many."""
    is_full = config.runtime == "inline" and actors == 1 and config.actors.envs_each != "auto"
    return config.env.exclusive or (
        is_full and config.eval_period is not None and not config.eval.env
    )


def eval_envs(config: Config, recipe: EnvRecipe, shares: EnvShares) -> int:
    source = recipe.source
    if source.seconds_to_make > SLOW_START and not (recipe.in_processes or source.is_stock):
        return 1  # They would take turns, so more of them would only make the batches larger.
    known = shares.envs if recipe.in_processes else shares.most
    spare = (config.env.max_instances or math.inf) - shares.envs
    return int(max(1, min(config.eval.count, source.most_at_once(known), spare)))


def env_shares(config: Config, hardware: Hardware, most_actors: float = math.inf) -> EnvShares:
    count, each, total = config.actors.count, config.actors.envs_each, config.actors.envs_total
    if config.env.exclusive:
        return EnvShares(1, 1)
    total = int(min(total, _most_envs(config)))
    if count == "auto":
        # One core is the learner's, and one serves everything else. In one process more actors
        # gain nothing, and a seed should give the same run on any machine.
        room = hardware.cores - 2 if config.runtime == "ray" else 1
        if hardware.is_cluster:
            room = int((hardware.cores - 1) / (config.cluster.actor_cpus or 1))
        wanted = (
            total if each == "auto" else min(math.ceil(total / each), _most_envs(config) / each)
        )
        count = int(max(1, min(room, wanted, most_actors)))
    shares = EnvShares(max(total, count) if each == "auto" else count * each, count)
    require_instances(config, shares.envs)
    return shares


def _most_envs(config: Config) -> float:
    """Of all the actors."""
    return (config.env.max_instances or math.inf) - bool(config.eval_period)


def require_instances(config: Config, envs: int) -> None:
    if envs > _most_envs(config):
        raise InputError(
            f"the actors would open {envs} envs, and env.max_instances leaves them "
            f"{_most_envs(config)}. Ask for fewer actors, or lower actors.envs_each."
        )
