"""A trained policy: loading it, and acting."""

from typing import Any

import gymnasium as gym
import numpy as np
from pydantic import ValidationError

from distrl.agent import AgentSpec
from distrl.agents import registry
from distrl.agents.builder import Builder, Model
from distrl.arrays import MASK, Array, Observation
from distrl.config.settings import EnvSettings, NetworkSettings
from distrl.envs.catalog import EnvFactory
from distrl.envs.codec import Codec
from distrl.envs.source import EnvSource, names_code
from distrl.errors import InputError
from distrl.policies.policy_file import Place, read_policy


class Policy:
    """Acts greedily on observations of the env that `make_env` gives. Get one by `load_policy`."""

    def __init__(
        self,
        agent: Builder,
        model: Model,
        env: EnvSettings,
        factory: EnvFactory | None = None,
        trusted: bool = True,
    ) -> None:
        self._agent, self._model, self._env = agent, model, env
        self._codec = agent.spec.codec
        self._factory, self._trusted = factory, trusted

    def act(self, observation: Any, action_mask: Any = None) -> Any:
        """The best action, in the env's own action space."""
        action = self._model.greedy(self._encode(observation, action_mask))
        if (actions := self._codec.actions).kind != "continuous":
            return actions.for_envs(action)[0]
        return np.asarray(actions.decode(action)[0])

    def value(self, observation: Any, action_mask: Any = None) -> float:
        """The largest Q. Reward scaling is undone; clipping cannot be."""
        value = self._model.values(self._encode(observation, action_mask))[0]
        return float(value) / self._agent.spec.settings.fixed_reward_scale

    def q_values(self, observation: Any, action_mask: Any = None) -> Array:
        """Q of each discrete action, in order from the first, and −inf where the mask forbids.

        For MFEC and NEC an action that was never taken has +inf, which `value` leaves out.
        """
        q: Array = self._model.q_values(self._encode(observation, action_mask))[0]
        return q / self._agent.spec.settings.fixed_reward_scale

    def make_env(self, render_mode: str | None = None) -> gym.Env[Any, Any]:
        """The env, with training's wrappers, resizing and stacking."""
        return self._source().make_stacked(render_mode)

    def _source(self, factory: EnvFactory | None = None, trust_code: bool = False) -> EnvSource:
        factory = factory or self._factory
        imported = names_code(self._env.model_copy(update={"id": None}) if factory else self._env)
        if imported and not (self._trusted or trust_code):
            raise _untrusted(imported)
        remedy = "In Python, pass the env's class or factory as env=."
        if factory is None and self._env.id is None:
            raise InputError(f"this policy's env was defined in a script or notebook. {remedy}")
        try:
            return EnvSource(self._env, factory, not self._codec.bypasses_normalizers)
        except InputError as error:
            raise (error if factory else InputError(f"{error}\n{remedy}")) from None

    def _encode(self, observation: Any, mask: Any) -> Observation:
        if mask is None and self._codec.mask_source in ("info", "method"):
            where = f"info['{MASK}']" if self._codec.mask_source == "info" else "env.action_masks()"
            raise InputError(
                f"this policy was trained with action masks. Pass action_mask={where}."
            )
        for part in self._codec.parts:
            if not np.isfinite(part.pick(observation)).all():
                where = f", in `{part.key}`" if part.path else ""
                raise InputError(
                    f"the observation holds NaN or infinity{where}. Give finite numbers."
                )
        return self._codec.encode_stacked(observation, mask)

    def __reduce__(self) -> tuple[Any, ...]:
        others = self._env, self._factory, self._trusted
        return _unpickled, (self._agent, self._model.state_dict(), *others)


def _unpickled(agent: Builder, arrays: dict[str, Array], *others: Any) -> Policy:
    return Policy(agent, registry.loaded_model(agent, arrays), *others)


def load_policy(
    path: Place,
    *,
    env: EnvFactory | None = None,
    agent: registry.AgentClass = None,
    trust_code: bool = False,
    last: bool = False,
) -> Policy:
    """Loads a policy file, a URL, or a run's best policy (with `last`, its last).

    A URL may end in `#sha256=HEX`. A run directory is trusted like a script; code that a file or a
    URL names is imported only with `trust_code`. `env` makes the env in place of `env.id`, and
    `agent` is the class to use in place of `agent.name`.
    """
    file, header, arrays, is_in_run = read_policy(path, last)
    trusted = trust_code or is_in_run
    try:
        if ":" in (name := header["agent"]["name"]) and not (trusted or agent):
            raise _untrusted([str(name)])
        if ":" not in name and name not in registry.BUILT_IN:
            raise InputError(
                f"{file} is a policy of {name!r:.40}, which this distrl lacks. Upgrade distrl."
            )
        spec = AgentSpec(
            registry.find(name, agent).Settings.model_validate(header["agent"]),
            NetworkSettings.model_validate(header["network"]),
            Codec.from_json(header["codec"]),
        )
        env_settings = EnvSettings.model_validate(header["env"])
    except InputError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        faults = error.errors() if isinstance(error, ValidationError) else []
        if unknown := [fault["loc"][0] for fault in faults if fault["type"] == "extra_forbidden"]:
            cause = "from a newer distrl. Upgrade distrl."
            if agent or ":" in name:
                cause = "which its agent's Settings no longer have. Put it back."
            raise InputError(f"{file} has the setting `{unknown[0]}`, {cause}") from None
        raise InputError(f"{file} has damaged settings ({error!r:.100}). Copy it again.") from None
    if spec.network.has_own_encoder and not trusted:
        raise _untrusted([spec.network.encoder])
    builder = registry.build(spec, agent)
    try:
        model = registry.loaded_model(builder, arrays)
    except registry.Misfit as error:
        raise InputError(f"the weights in {file} do not fit its network: {error}") from None
    return Policy(builder, model, env_settings, env, trusted)


def _untrusted(names: list[str]) -> InputError:
    return InputError(
        f"this policy would import {', '.join(names)}, which runs that code. If you trust its "
        "author, pass --trust-code (in Python, trust_code=True)."
    )
