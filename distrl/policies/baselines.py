"""Functions and policies that act on an env's own observations."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from distrl.arrays import MASK
from distrl.config import usercode
from distrl.config.entries import names_agent
from distrl.envs.catalog import parameters
from distrl.envs.eval_envs import Rules
from distrl.envs.spaces.codec import Codec
from distrl.envs.stepping.records import Rule
from distrl.errors import InputError, RunError, UserCodeError
from distrl.policies.episode import PolicyEpisode
from distrl.policies.policy import Policy, load_policy
from distrl.policies.policy_file import Place

Heuristic = Callable[..., Any]


@dataclass(frozen=True)
class Baseline:
    """It travels to the evaluator, where a function is imported by its name."""

    player: Policy | Heuristic | str

    @staticmethod
    def of(given: Policy | Place | Heuristic, codec: Codec, trust_code: bool = False) -> "Baseline":
        """Raises `InputError` if it cannot be loaded, or cannot play in an env of that codec."""
        if isinstance(given, str) and names_agent(given):
            usercode.load_callable(given, "eval.baseline")
            return Baseline(given)
        if callable(given):
            return Baseline(given)
        try:
            policy = (
                given if isinstance(given, Policy) else load_policy(given, trust_code=trust_code)
            )
        except InputError as error:
            raise InputError(
                f"eval.baseline: {error} To do without, set eval.baseline=null."
            ) from None
        if not fits(policy._codec, codec):
            raise InputError(
                "eval.baseline is a policy for other spaces. Give one for this env, or a function."
            )
        return Baseline(policy)

    def __call__(self) -> Rules:
        player = self.player
        if isinstance(player, str):
            player = usercode.load_callable(player, "eval.baseline")
        return _of_policy(player) if isinstance(player, Policy) else of_function(player)


def fits(own: Codec, env: Codec) -> bool:
    """Whether a policy with its `own` codec can play in an env."""
    shapes = {part.path: (part.env_shape, part.sizes) for part in env.parts}
    sees = all(shapes.get(part.path) == (part.env_shape, part.sizes) for part in own.public.parts)
    return sees and _outline(own) == _outline(env)


def guarded(function: Heuristic) -> Callable[[Any, Any, str | None], Any]:
    """It takes an observation, a mask and a player's name, and passes on what is asked for."""
    wanted = parameters(function) & {MASK, "player"}

    def act(observation: Any, mask: Any, player: str | None) -> Any:
        known = {MASK: mask} | ({} if player is None else {"player": player})
        try:
            with usercode.running("the function that plays"):
                action = function(observation, **{k: v for k, v in known.items() if k in wanted})
        except UserCodeError as error:  # It must not pass for a fault of the env's.
            raise RunError(str(error)) from None
        if action is None:
            raise InputError("the function that plays returned None. Return an action.")
        return action

    return act


def of_function(function: Heuristic) -> Rules:
    act = guarded(function)
    return Rules(lambda _: lambda observation, reward, mask: act(observation, mask, None))


def _of_policy(policy: Policy) -> Rules:
    def start(rng: np.random.Generator) -> Rule:
        model = policy._model
        return PolicyEpisode(model, model.acting(policy._samples, [rng]), policy._env).act

    return Rules(start)


def _outline(codec: Codec) -> tuple[Any, ...]:
    """Of the action space, whether or not the agent enumerates it."""
    return tuple(getattr(codec.actions, name, ()) for name in ("starts", "sizes", "low", "high"))
