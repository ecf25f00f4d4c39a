"""What a plan needs for an env with several players."""

import dataclasses

from distrl.agent.builder import Builder
from distrl.config import usercode
from distrl.config.settings import Config, dotted
from distrl.envs.spaces.roster import STATE
from distrl.envs.trial.probe import Probe
from distrl.errors import InputError
from distrl.policies.opponents import shares_of
from distrl.runtime.plan.specs import Plan

_OF_POOL = ("players.latest_share", "players.pool_size", "players.pool_every_steps")


def without_unused_state(config: Config, found: Probe, agent: Builder) -> Probe:
    """Only a separate critic can use `state()`."""
    source, codec = found.recipe.source, found.recipe.codec
    if not (codec.players and source.state_size) or agent.has_critic():
        return found
    source.state_size = 0
    codec = dataclasses.replace(codec, parts=tuple(one for one in codec.parts if one.key != STATE))
    note = f"{config.agent.name} has no critic apart from its policy, so it does not use state()."
    return dataclasses.replace(
        found,
        recipe=dataclasses.replace(found.recipe, codec=codec),
        frames={key: frames for key, frames in found.frames.items() if key != STATE},
        notes=[*found.notes, note],
    )


def with_opponents(plan: Plan) -> Plan:
    """Raises `InputError` for settings that have no meaning with these players."""
    config, codec = plan.config, plan.env.recipe.codec
    settings, players = config.players, codec.players
    _require_meaning(plan)
    if players is None or not players.has_opponents:
        return plan
    with usercode.noting_files():
        shares = shares_of(settings.opponents, codec, "players.opponents")
        scored = shares_of(config.eval.opponent, codec, "eval.opponent")
    has_pool = any(one.make is None for one in shares)
    if not has_pool:
        _refuse(config, _OF_POOL, "players.opponents does not have self")
    replace = dataclasses.replace
    return replace(
        plan,
        actor=replace(plan.actor, opponents=shares, latest_share=settings.latest_share),
        learner=replace(plan.learner, pool=settings if has_pool else None),
        evaluator=plan.evaluator and replace(plan.evaluator, opponents=scored, has_pool=has_pool),
    )


def _require_meaning(plan: Plan) -> None:
    config, players = plan.config, plan.env.recipe.codec.players
    of_opponents = ("players.opponents", "eval.opponent", *_OF_POOL)
    if players is None:
        _refuse(config, ("players.teams", *of_opponents), "the env has one player")
        return
    if not players.has_opponents:
        _refuse(config, of_opponents, "all players are in one team")
    for is_set, why in (
        (config.env.exclusive, "env.exclusive never pauses an episode, and here players wait"),
        (config.replay.prefill, "replay.prefill holds the steps of one player"),
        (config.eval.at_most, "eval.at_most limits the costs of one player"),
    ):
        if is_set:
            raise InputError(f"the env has several players, and {why}. Remove that setting.")
    if plan.coordinator.flow.plays_to_the_end and players.team_size > 1:
        raise InputError(
            f"{config.agent.name} plays all episodes out together, and those of a team's players "
            "end at different times. Use ppo."
        )


def _refuse(config: Config, keys: tuple[str, ...], why: str) -> None:
    """A preset may have set them, for envs of either kind."""
    usual = dotted(Config(agent=config.agent).plain())
    for key, value in dotted(config.plain()).items():
        if key in keys and key in config.origin.given and value != usual[key]:
            raise InputError(f"{key} is set, but {why}. Remove it.")
