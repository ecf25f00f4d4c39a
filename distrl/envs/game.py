"""A PettingZoo env as a Gymnasium env, whose every step is one decision of one player.

So it is stepped, restarted and filmed as any other. `players/` gives each player its own steps.
"""

import copy
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from distrl.arrays import MASK, Array, as_numbers
from distrl.config.settings import EnvSettings
from distrl.envs.infos import only_numbers
from distrl.envs.spaces.reading import action_codec, leaves, observation_parts
from distrl.envs.spaces.roster import PLAYER, STATE, OwnSpaces, Roster, key_of
from distrl.envs.turns import Parallel, Prompt, TurnBased
from distrl.errors import InputError

TURN = "_distrl_turn"
"""The key of `info` that holds a `Turn`."""
MOST_PLAYERS, MOST_STATE_VALUES = 4096, 10_000
Stepped = tuple[Any, float, bool, bool, dict[str, Any]]


class Sight(NamedTuple):
    """What a player is shown."""

    player: int
    reward: float
    """All that it was paid since its last decision."""
    observation: Any
    mask: Any
    """Both padded, for a player who leaves; and as the env gave them, for one who is due."""
    info: dict[str, Any]
    terminated: bool = False


class Turn(NamedTuple):
    leaving: list[Sight]
    """The players whose episodes have ended since the last turn."""
    due: Sight | None
    """None once the game is over."""
    is_cut: bool = False


class OwnAction(NamedTuple):
    """One that is in its player's own space, and not in the padded one."""

    action: Any


def has_players(env: Any) -> bool:
    return hasattr(env, "possible_agents") and callable(getattr(env, "action_space", None))


def state_size(env: Any) -> int:
    """Of the `state()` that critics are given; 0 if it has none, or too large a one."""
    env.reset(seed=0)
    try:
        has_method = callable(getattr(getattr(env, "unwrapped", env), "state", None))
        size = _flattened(env.state()).size if has_method else 0
    except (NotImplementedError, AttributeError):
        return 0
    return 0 if size > MOST_STATE_VALUES else size


def _flattened(state: Any) -> Array:
    """Its numbers."""
    if (array := as_numbers(state)) is not None:
        return array.ravel()
    parts = list(state.values()) if isinstance(state, Mapping) else state
    listed = parts if isinstance(parts, tuple | list) else ()
    return np.concatenate([np.empty(0), *map(_flattened, listed)])


class Game(gym.Env[Any, Any]):
    """Its reward is the mean of all that the players were told of. No player makes more than
    `most_decisions` in a game."""

    def __init__(self, env: Any, settings: EnvSettings, state: int, most_decisions: float) -> None:
        self.players, self._state_size, self._limit = env, state, most_decisions
        self.metadata, self.render_mode = (
            getattr(env, "metadata", {}),
            getattr(env, "render_mode", None),
        )
        self.api = TurnBased(env) if hasattr(env, "agent_iter") else Parallel(env)
        self.prepare: Callable[[Any], Any] = lambda observation: observation
        """What the wrappers around it do to an observation."""
        self._indices = {name: index for index, name in enumerate(env.possible_agents)}
        self.roster, observations, self.action_space = _read_spaces(env, settings)
        observations |= {STATE: spaces.Box(-np.inf, np.inf, (state,))} if state else {}
        self.observation_space = spaces.Dict(observations)
        self._own_state: Array = np.empty(0)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._prompts, self._decisions = self.api.play(seed, options), [0] * len(self._indices)
        self._open: dict[Any, dict[str, Any]] = {}
        """The latest observation of each player who is in the game."""
        observation, _, _, _, info = self._until_due(None)
        if not self._open:
            raise InputError("the env has no player with a move to make after reset. Give it one.")
        return observation, info

    def step(self, action: Any) -> Stepped:
        if isinstance(action, OwnAction):
            return self._until_due(action.action)
        return self._until_due(self.roster.own_action(self._due, action))

    def render(self) -> Any:
        return self.players.render()

    def close(self) -> None:
        self.players.close()

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        env = getattr(self.players, "unwrapped", self.players)
        if is_known := force or hasattr(env, name):
            setattr(env, name, value)
        return is_known

    def _until_due(self, action: Any) -> Stepped:
        leaving, is_cut = list[Sight](), False
        while (prompt := self._next(action)) is not None:
            player, action = self._index(prompt.name), None
            if prompt.terminated or prompt.truncated:
                leaving.append(self._left(prompt))
            elif is_cut := any(
                self._decisions[self._index(x)] >= self._limit for x in prompt.movers
            ):
                leaving.append(self._left(prompt._replace(truncated=True)))
                break
            else:
                return self._turn(player, prompt, leaving)
        for name in list(self._open):
            last = self.api.unfinished(name)
            leaving.append(self._left(last._replace(terminated=False) if is_cut else last))
        paid = sum(one.reward for one in leaving) / len(self._indices)
        return self._shown, paid, not is_cut, is_cut, {TURN: Turn(leaving, None, is_cut)}

    def _next(self, action: Any) -> Prompt | None:
        try:
            return self._prompts.send(action)
        except StopIteration:
            return None

    def _turn(self, player: int, prompt: Prompt, leaving: list[Sight]) -> Stepped:
        info = prompt.info if isinstance(prompt.info, Mapping) else {}
        own_mask = self.roster.own_mask(prompt.observation, info)
        self._due, self._decisions[player] = player, self._decisions[player] + 1
        self._shown = self._open[prompt.name] = self._observation(player, prompt.observation)
        due = Sight(
            player, _number(prompt.reward), prompt.observation, own_mask, only_numbers(info)
        )
        mask = self.roster.mask(player, own_mask)
        paid = sum((one.reward for one in leaving), due.reward) / len(self._indices)
        told = {TURN: Turn(leaving, due)} | ({} if mask is None else {MASK: mask})
        return self._shown, paid, False, False, told

    def _left(self, prompt: Prompt) -> Sight:
        player, seen = self._index(prompt.name), self._open.pop(prompt.name, None)
        info = prompt.info if isinstance(prompt.info, Mapping) else {}
        if seen is not None and prompt.observation is not None:
            seen = self._observation(player, prompt.observation)
        own_mask = self.roster.own_mask(prompt.observation, info)
        # PettingZoo masks every action of a player who is not due.
        mask = self.roster.mask(player, own_mask if np.any(own_mask) else None)
        seen = seen and self.prepare(seen)
        reward, terminated = _number(prompt.reward), bool(prompt.terminated)
        return Sight(player, reward, seen, copy.copy(mask), only_numbers(info), terminated)

    def _observation(self, player: int, own: Any) -> dict[str, Any]:
        observation = self.roster.observation(player, own)
        if self._state_size:
            observation[STATE] = self._own_state = self._state()
        return observation

    def _state(self) -> Array:
        """At the size that it had at first. After the end, the env may have none."""
        state = np.zeros(self._state_size, np.float32)
        try:
            values = _flattened(self.players.state())[: len(state)]
        except Exception:
            if self.players.agents:
                raise
            values = self._own_state
        state[: len(values)] = values
        return state

    def _index(self, name: Any) -> int:
        if name not in self._indices:
            raise InputError(
                f"the env has a player {name!r:.60} that possible_agents lacks. Add it."
            )
        return self._indices[name]


def _number(reward: Any) -> float:
    array = as_numbers(reward)
    if array is None or array.size != 1 or not abs(array.item()) < 3e38:
        raise InputError(f"the env paid a player {reward!r:.60}. Pay one finite number.")
    return float(array.item())


def _read_spaces(env: Any, settings: EnvSettings) -> tuple[Roster, dict[str, Any], Any]:
    """Also gives the parts of the padded observation, and the padded action space."""
    names = list(env.possible_agents)
    if not 0 < len(set(map(str, names))) == len(names) <= MOST_PLAYERS:
        raise InputError(f"possible_agents must list 1 to {MOST_PLAYERS:,} different names.")
    actions = [env.action_space(name) for name in names]
    are_alike = all(one == actions[0] for one in actions)
    own = [
        OwnSpaces(
            observation_parts(env.observation_space(name), settings.image_layout),
            None if are_alike else action_codec(space),  # type: ignore[arg-type]
        )
        for name, space in zip(names, actions, strict=True)
    ]
    distinct = tuple(dict.fromkeys(own))
    sizes = [one.actions.mask_size for one in distinct if one.actions]
    is_plain = isinstance(actions[0], spaces.Discrete)
    choices = max(sizes, default=int(actions[0].n) if is_plain else 0)
    groups = tuple(map(distinct.index, own))
    roster = Roster(tuple(map(str, names)), distinct, groups, choices, settings.use_action_mask)
    first = dict(leaves(env.observation_space(names[0])))
    parts = {key_of(part): first[part.path] for part in own[0].parts}
    parts |= {key: spaces.Box(-np.inf, np.inf, (n,)) for key, n in roster.widths.items() if n}
    parts[PLAYER] = spaces.Discrete(len(names))
    if are_alike:
        return roster, parts, actions[0]
    padded: list[spaces.Space[Any]] = [spaces.Discrete(choices)] if choices else []
    padded += [spaces.Box(-1, 1, (roster.elements,))] if roster.elements else []
    return roster, parts, spaces.Tuple(padded) if len(padded) > 1 else padded[0]
