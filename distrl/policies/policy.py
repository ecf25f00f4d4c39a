"""A trained policy: loading it, and acting."""

import copy
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import gymnasium as gym
import numpy as np
from pydantic import ValidationError

from distrl import registry
from distrl.agent.acting import ActingModel
from distrl.agent.algorithm import AgentSpec
from distrl.agent.builder import Builder
from distrl.arrays import MASK, Array, Observation, as_numbers
from distrl.config import references
from distrl.config.entries import Overrides, is_url
from distrl.config.reader import changed_env
from distrl.config.settings import EnvSettings, EvalEnvSettings, NetworkSettings
from distrl.envs.catalog import EnvFactory
from distrl.envs.source import EnvSource, names_code, names_program
from distrl.envs.spaces.codec import Codec
from distrl.envs.vectors import row_of
from distrl.errors import InputError
from distrl.policies.episode import PolicyEpisode
from distrl.policies.policy_file import Place, read_policy
from distrl.policies.preprocessing import Seat, for_env, given_mask, image_steps

_MAKING = ("id", "kwargs", "wrappers")
BYTES_AT_ONCE = 2**20
"""Of observations in one pass through the network."""


class Policy:
    """A trained policy, which acts on the observations of the env from `make_env`."""

    def __init__(
        self,
        agent: Builder,
        model: ActingModel,
        env: EnvSettings,
        factory: EnvFactory | None = None,
        trusted: bool = True,
        eval_env: EvalEnvSettings | None = None,
        samples: bool = False,
        seed: int | None = None,
        header: dict[str, Any] | None = None,
    ) -> None:
        self._header = header or {}
        self._samples, self._rng = samples, np.random.default_rng(seed)
        self._agent, self._model, self._env = agent, model, env
        self._codec, self._eval_env = agent.spec.codec, eval_env or EvalEnvSettings()
        self._factory, self._trusted = factory, trusted

    def act(self, observation: Any, action_mask: Any = None, *, player: Any = None) -> Any:
        """The best action or, if the policy samples, a draw. It is in the env's own space.

        Where the env has several players, `player` is the name of the one who is due.
        """
        seat = Seat(self._codec, player)
        return seat.own(
            for_env(self._codec, self._choose(self._encode(observation, action_mask, seat)))
        )

    def act_batch(self, observations: Any, action_mask: Any = None, *, player: Any = None) -> Any:
        """The actions for observations that are stacked on a first axis, as a vector env's.

        A policy from a table takes a table or a list of rows, and gives a list.
        """
        codec, actions, seat = self._codec.public, self._codec.actions, Seat(self._codec, player)
        if codec.table:
            return list(map(self.act, _rows_of(observations)))
        if not (count := len(np.atleast_1d(seat.parts[0].pick(observations)))):
            raise InputError("act_batch got no observations. Give at least one.")
        if codec.players:
            masks = [None if action_mask is None else row_of(action_mask, i) for i in range(count)]
            each = [self._encode(row_of(observations, i), masks[i], seat) for i in range(count)]
            seen = {key: np.concatenate([one[key] for one in each]) for key in each[0]}
        else:
            seen = codec.encode_stacked(observations, count)
            if (given := given_mask(codec, observations, action_mask, batched=True)) is not None:
                seen[MASK] = self._masks(given, count)
        starts = range(0, count, size := max(1, BYTES_AT_ONCE // codec.stack // codec.frame_bytes))
        parts = ({key: values[one : one + size] for key, values in seen.items()} for one in starts)
        chosen = np.concatenate(list(map(self._choose, parts)))
        if seat.is_padded:
            return np.array([seat.own(one) for one in actions.for_envs(chosen)])
        decoded = actions.decode(chosen)
        return actions.nest.build_batch(iter(decoded.T)) if actions.nest else decoded

    def new_episode(self, *, player: Any = None) -> PolicyEpisode:
        """Starts an episode that preprocesses raw observations and carries the policy's state.

        Each player of a game needs its own.
        """
        acting = self._model.acting(self._samples, [self._rng])
        return PolicyEpisode(self._model, acting, self._env, player)

    @property
    def actions(self) -> list[Any]:
        """The env's own action for each entry of `q_values`; an index, if the players' differ."""
        if (actions := self._codec.actions).kind != "discrete":
            raise InputError("this policy's actions are not enumerated, so they cannot be listed.")
        listed = actions.for_envs(np.arange(actions.size))
        return list(map(self._codec.table.own, listed) if self._codec.table else listed)

    def probabilities(
        self, observation: Any, action_mask: Any = None, *, player: Any = None
    ) -> Array:
        """For discrete actions: the chance that `act` gives each entry of `actions`."""
        count = len(self.actions)
        seen = self._encode(observation, action_mask, Seat(self._codec, player))
        if not self._samples:
            return np.asarray(np.arange(count) == self._model.greedy(seen)[0], float)
        chances = self._model.distribution(seen)["probabilities"][0]
        return np.asarray(chances.astype(float) / chances.sum(dtype=float))

    def value(
        self, observation: Any, action_mask: Any = None, *, player: Any = None, state: Any = None
    ) -> float:
        """The largest Q, or the critic's value. Reward scaling is undone; clipping cannot be.

        A critic that has learned from a game's `state()` needs that as `state`.
        """
        seat = Seat(self._codec, player, state, for_critic=True)
        value = self._model.values(self._encode(observation, action_mask, seat))[0]
        return float(value) / self._agent.spec.settings.fixed_reward_scale

    def q_values(self, observation: Any, action_mask: Any = None, *, player: Any = None) -> Array:
        """Q of each discrete action, in order from the first, and −inf where the mask forbids.

        For MFEC and NEC an action that was never taken has +inf, which `value` leaves out.
        """
        seen = self._encode(observation, action_mask, Seat(self._codec, player))
        q: Array = self._model.q_values(seen)[0]
        return q / self._agent.spec.settings.fixed_reward_scale

    def make_env(
        self, render_mode: str | None = None, overrides: Overrides = ()
    ) -> gym.Env[Any, Any]:
        """The env, with training's wrappers, resizing and stacking, and any `env.*` overrides.

        For several players it is the PettingZoo env, with its wrappers alone.
        """
        return self._source(overrides=overrides).make_stacked(render_mode)

    def _choose(self, seen: Observation) -> Array:
        if not self._samples:
            return self._model.greedy(seen)
        rngs = [self._rng] * len(next(iter(seen.values())))
        return self._model.sampled(seen, rngs)

    def _scoring(self, trust_code: bool) -> dict[str, Any]:
        """Its run's settings for that. Only trust lets a file name code, or a variable."""
        scoring = copy.deepcopy(dict(self._header.get("eval", {})))
        if self._trusted or trust_code:
            return dict(references.with_variables(scoring))
        is_safe = scoring.get("opponent") == "self"
        scoring |= {"baseline": None, "opponent": "self" if is_safe else "random"}
        return dict(references.resolved({"eval": scoring}, False)["eval"])

    def _source(
        self,
        factory: EnvFactory | None = None,
        trust_code: bool = False,
        overrides: Overrides = (),
        scoring: dict[str, Any] | None = None,
    ) -> EnvSource:
        """With `scoring`, which the overrides may change, it is the env of evaluations."""
        evaluates = scoring is not None
        own = self._eval_env.over(self._env) if evaluates else self._env
        settings, given = changed_env(own, overrides, scoring)
        given |= {"id"} if factory else set()
        if not ((evaluates and self._eval_env.id) or "id" in given):
            factory = factory or self._factory
        stored = {"id": None} if factory or "id" in given else {}
        imported = names_code(
            settings.model_copy(update=stored | {one: [] for one in given & {"wrappers"}})
        )
        if imported and not (self._trusted or trust_code):
            raise _untrusted(imported)
        started = [] if "kwargs.command" in given else names_program(settings)
        if started and not (self._trusted or trust_code):
            raise _untrusted(started, "start")
        making = {"env": settings.model_dump(include=set(_MAKING))}
        making = references.resolved(making, self._trusted or trust_code)
        settings = settings.model_copy(update=making["env"])
        remedy = "In Python, pass the env's class or factory as env=."
        if self._codec.table or (self._header.get("is_offline") and not (factory or settings.id)):
            raise InputError(
                "this policy has learned from logs, with no env. Use estimate; or, to play it in "
                "an env, train it with env.id set."
            )
        if factory is None and settings.id is None:
            raise InputError(f"this policy's env was defined in a script or notebook. {remedy}")
        try:
            return EnvSource(settings, factory, self._codec)
        except InputError as error:
            raise (error if factory else InputError(f"{error}\n{remedy}")) from None

    def _encode(self, observation: Any, mask: Any, seat: Seat) -> Observation:
        codec = seat.codec
        if (codec.players or codec.table) and (codec.stack > 1 or image_steps(self._env, codec)):
            raise InputError(
                "this policy's observations are stacked or resized. Play it with "
                "policy.new_episode(), which does that."
            )
        observation, mask = seat.shared(observation, mask)
        mask, seen = given_mask(codec, observation, mask), codec.encode_stacked(observation)
        return seen if mask is None else seen | {MASK: self._codec.encode_mask(mask)[None]}

    def _masks(self, masks: Any, count: int) -> Array:
        array = as_numbers(masks)
        if array is not None and (flags := self._codec.ready_masks(array, count)) is not None:
            return flags
        if not isinstance(masks, Mapping | tuple) and np.shape(np.array(masks, object))[:1] != (
            count,
        ):
            raise InputError(f"there are {count} observations. Give as many action masks.")
        # A vector env also asks for an action where an episode has just ended.
        rows = (row_of(masks, index) for index in range(count))
        return np.array([self._codec.encode_mask(row, episode_over=True) for row in rows])

    def __reduce__(self) -> tuple[Any, ...]:
        others = self._env, self._factory, self._trusted, self._eval_env, self._samples
        return _unpickled, (self._agent, self._model.state_dict(), *others, None, self._header)


def _rows_of(table: Any) -> Any:
    if isinstance(table, Mapping) or hasattr(table, "iloc"):
        return [
            dict(zip(table, row, strict=True))
            for row in zip(*(table[k] for k in table), strict=True)
        ]
    return table.to_pylist() if hasattr(table, "to_pylist") else table


def _unpickled(agent: Builder, arrays: dict[str, Array], *others: Any) -> Policy:
    return Policy(agent, registry.loaded_model(agent, arrays), *others)


def load_policy(
    path: Place,
    *,
    env: EnvFactory | None = None,
    agent: registry.AgentClass = None,
    trust_code: bool = False,
    last: bool = False,
    actions: Literal["auto", "greedy", "sampled"] = "auto",
    seed: int | None = None,
) -> Policy:
    """Loads a policy from a file, a URL or a run. Of a run it takes the best, unless `last`.

    A URL may end in `#sha256=HEX`. A run directory is trusted like a script; code that a file or a
    URL names is imported only with `trust_code`. `env` makes the env in place of `env.id`, and
    `agent` is the class to use in place of `agent.name`. With `actions`, a policy that has a
    distribution acts otherwise than it was saved to, and `seed` seeds its draws.
    """
    file, header, arrays, is_in_run = read_policy(path, last)
    trusted = trust_code or is_in_run
    try:
        header = _with_references(header, path, trusted)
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
        eval_env = EvalEnvSettings.model_validate(header.get("eval_env", {}))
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
    if actions not in ("auto", "greedy", "sampled"):
        raise InputError(f"actions is {actions!r}. Give auto, greedy or sampled.")
    samples = (header.get("actions") if actions == "auto" else actions) == "sampled"
    if samples and not model.can_sample:
        raise InputError(f"the policy of {name} has no distribution. Pass actions='greedy'.")
    return Policy(builder, model, env_settings, env, trusted, eval_env, samples, seed, header)


def _with_references(header: dict[str, Any], path: Place, is_trusted: bool) -> dict[str, Any]:
    """What only makes the env is left until that is made."""
    secrets: dict[str, Any] = {}
    if is_trusted and not is_url(os.fspath(path)):
        place = Path(path).expanduser().absolute()
        for folder in [place] if place.is_dir() else reversed(place.parents[:2]):
            secrets |= references.read_secrets(folder)["settings"]
    remedy = "Put that file beside the policy's, and pass --trust-code (trust_code=True)."
    header = header | {"eval": references.with_secrets(header.get("eval", {}), secrets, "eval")}
    for key, prefix in (("agent",) * 2, ("network",) * 2, ("env",) * 2, ("eval_env", "eval.env")):
        settings = references.with_secrets(header.get(key, {}), secrets, prefix)
        now = {k: v for k, v in dict(settings).items() if "env" not in key or k not in _MAKING}
        header[key] = settings | references.resolved({prefix: now}, is_trusted, remedy)[prefix]
    return header


def _untrusted(names: list[str], deed: str = "import") -> InputError:
    return InputError(
        f"this policy would {deed} {', '.join(names)}, which runs that code. If you trust its "
        "author, pass --trust-code (in Python, trust_code=True)."
    )
