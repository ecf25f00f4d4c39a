"""A trained policy: saving, loading, acting and scoring."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import safetensors
import safetensors.numpy
import torch

from distrl import agents, files, seeds
from distrl.agents.contract import Agent, Blueprint, Model
from distrl.arrays import MASK, Array, Observation
from distrl.config.settings import EnvSettings, NetworkSettings
from distrl.envs.codec import Codec
from distrl.envs.probe import probe
from distrl.envs.source import EnvSource, names_code
from distrl.errors import InputError
from distrl.networks.devices import torch_state
from distrl.roles.evaluator import play

FORMAT_VERSION = 1
BEST, LAST = "best.safetensors", "last.safetensors"
EnvFactory = Callable[..., gym.Env[Any, Any]]


class Policy:
    """Acts greedily on observations of the env that `make_env` gives. Get one by `load_policy`."""

    def __init__(
        self,
        agent: Agent,
        model: Model,
        env: EnvSettings,
        factory: EnvFactory | None = None,
        trusted: bool = True,
    ) -> None:
        self._agent, self._model, self._env = agent, model, env
        self._codec = agent.blueprint.codec
        self._factory, self._trusted = factory, trusted

    def act(self, observation: Any, action_mask: Any = None) -> Any:
        """The best action, in the env's own action space."""
        action = self._model.greedy(self._encode(observation, action_mask))
        decoded = self._codec.actions.decode(action)[0]
        is_index = decoded.ndim == 0 and self._codec.actions.kind == "discrete"
        return int(decoded) if is_index else np.asarray(decoded)

    def value(self, observation: Any, action_mask: Any = None) -> float:
        """The largest Q. Reward scaling is undone; clipping cannot be."""
        value = self._model.values(self._encode(observation, action_mask))[0]
        return float(value) / self._agent.blueprint.settings.reward_scale

    def q_values(self, observation: Any, action_mask: Any = None) -> Array:
        """Q of each discrete action, in order from the first, and −inf where the mask forbids."""
        q: Array = self._model.q_values(self._encode(observation, action_mask))[0]
        return q / self._agent.blueprint.settings.reward_scale

    def make_env(self, render_mode: str | None = None) -> gym.Env[Any, Any]:
        """The env, with training's wrappers, resizing and stacking."""
        return self._source().make_stacked(render_mode)

    def _source(self, factory: EnvFactory | None = None) -> EnvSource:
        factory = factory or self._factory
        imported = names_code(self._env.model_copy(update={"id": None}) if factory else self._env)
        if imported and not self._trusted:
            raise _untrusted(imported)
        remedy = "In Python, pass the env's class or factory as env=."
        if factory is None and self._env.id is None:
            raise InputError(f"this policy's env was defined in a script or notebook. {remedy}")
        try:
            return EnvSource(self._env, factory)
        except InputError as error:
            raise (error if factory else InputError(f"{error}\n{remedy}")) from None

    def _encode(self, observation: Any, mask: Any) -> Observation:
        if mask is None and self._codec.mask_source in ("info", "method"):
            where = f"info['{MASK}']" if self._codec.mask_source == "info" else "env.action_masks()"
            raise InputError(
                f"this policy was trained with action masks. Pass action_mask={where}."
            )
        return self._codec.encode_stacked(observation, mask)


@dataclass(frozen=True)
class EvalResult:
    mean: float
    std: float
    returns: list[float]
    lengths: list[int]


def save_policy(
    file: Path, agent: Agent, model: Model, env: EnvSettings, score: float | None = None
) -> None:
    header = {
        "format_version": FORMAT_VERSION,
        "agent": agent.blueprint.settings.model_dump(mode="json"),
        "network": agent.blueprint.network.model_dump(mode="json"),
        "env": env.model_dump(mode="json"),
        "codec": agent.blueprint.codec.to_json(),
        "score": score,
    }
    with files.replacing(file) as partial:
        safetensors.numpy.save_file(model.state_dict(), partial, {"distrl": json.dumps(header)})


def load_policy(
    path: str | os.PathLike[str],
    *,
    env: EnvFactory | None = None,
    trust_code: bool = False,
    last: bool = False,
) -> Policy:
    """Loads a policy file, or a run's best policy (its last, with `last` or if it has no best).

    A run directory is trusted like a script. Code that a lone file names is imported only with
    `trust_code`. `env` makes the env in place of the saved `env.id`.
    """
    place = Path(path).expanduser()
    file, trusted = find_policy(place, last), trust_code or place.is_dir()
    header, arrays = read_policy(file)
    try:
        blueprint = Blueprint(
            agents.SETTINGS[header["agent"]["name"]].model_validate(header["agent"]),
            NetworkSettings.model_validate(header["network"]),
            Codec.from_json(header["codec"]),
        )
        env_settings = EnvSettings.model_validate(header["env"])
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{file} has damaged settings ({error!r:.100}). Copy it again.") from None
    if blueprint.network.has_own_encoder and not trusted:
        raise _untrusted([blueprint.network.encoder])
    agent = agents.build(blueprint)
    with torch.random.fork_rng(devices=[]):
        model = agent.model()
    try:
        model.load_state_dict(arrays)
    except (RuntimeError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"the weights in {file} do not fit its network: {error}") from None
    return Policy(agent, model, env_settings, env, trusted)


def evaluate(
    policy: Policy | str | os.PathLike[str],
    episodes: int = 10,
    *,
    seed: int = 0,
    env: EnvFactory | None = None,
    trust_code: bool = False,
    last: bool = False,
) -> EvalResult:
    """Plays `episodes` greedily. No seed gives episodes that a run trained or was scored on."""
    if episodes < 1 or seed < 0:
        raise InputError("episodes must be at least 1, and seed at least 0.")
    if not isinstance(policy, Policy):
        policy = load_policy(policy, env=env, trust_code=trust_code, last=last)
    source = policy._source(env)
    recipe = probe(source, seed).recipe
    if recipe.codec != policy._codec:
        raise InputError(
            f"{source.name} has other spaces or masks than this policy was trained on. "
            "Use the env as it was then."
        )
    env_rng, rng = seeds.stream(seed, seeds.Role.PLAYER, index=1).spawn(2)
    envs = recipe.open(1 if source.settings.exclusive else min(episodes, 8), env_rng, must_end=True)
    try:
        with torch_state(threads=1, seed=seed):
            played = play(policy._model, envs, episodes, 0.0, rng)
    finally:
        envs.close()
    returns = [episode.score for episode in played]
    lengths = [episode.length for episode in played]
    return EvalResult(float(np.mean(returns)), float(np.std(returns)), returns, lengths)


def find_policy(place: Path, last: bool = False) -> Path:
    if not place.exists():
        raise InputError(f"{place} does not exist. Give a run directory or a .safetensors file.")
    if not place.is_dir():
        if last:
            raise InputError(f"{place} is one policy, so it has no last. Give its run directory.")
        return place
    for name in (LAST,) if last else (BEST, LAST):
        if (place / name).exists():
            return place / name
    raise InputError(f"{place} holds no policy. Give the directory of a run that has trained.")


def read_policy(file: Path, arrays: bool = True) -> tuple[dict[str, Any], dict[str, Array]]:
    try:
        with safetensors.safe_open(file, "numpy") as opened:
            header = json.loads(opened.metadata()["distrl"])
            version = int(header["format_version"])
            tensors = opened.get_tensors() if arrays else {}
    except (safetensors.SafetensorError, OSError, KeyError, TypeError, ValueError):
        raise InputError(
            f"{file} is not a distrl policy, or is damaged. Give a run's {BEST} or {LAST}."
        ) from None
    if version > FORMAT_VERSION:
        raise InputError(f"{file} has format {version}, from a newer distrl. Upgrade distrl.")
    return header, tensors


def _untrusted(names: list[str]) -> InputError:
    return InputError(
        f"this policy would import {', '.join(names)}, which runs that code. If you trust its "
        "author, pass --trust-code (in Python, trust_code=True)."
    )
