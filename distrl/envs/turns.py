"""PettingZoo's two APIs, as one series of turns."""

from collections import defaultdict
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple

from distrl.errors import InputError

MOST_IDLE_STEPS = 100_000


class Prompt(NamedTuple):
    """The env turns to a player: for an action, or to say that its episode is over."""

    name: Any
    observation: Any
    """None if the env has none for a player who leaves."""
    reward: Any
    """All that it was paid since its last prompt."""
    info: Any
    terminated: bool = False
    truncated: bool = False
    movers: Sequence[Any] = ()
    """At the first prompt for a step of the env: all who are about to choose."""


Prompts = Generator[Prompt, Any, None]
"""It is sent the action for each prompt that wants one."""


class TurnBased:
    def __init__(self, env: Any) -> None:
        self._env = env
        self.paid: defaultdict[Any, float] | None = None
        """If set, it sums the env's `rewards`, which must agree with what `last` gives."""

    def play(self, seed: int | None, options: Any) -> Prompts:
        env, gone, repeats = self._env, set(), 0
        env.reset(seed=seed, options=options)
        while env.agents:
            prompt = Prompt(name := env.agent_selection, *_in_order(*env.last()))
            if not (prompt.terminated or prompt.truncated):
                gone.discard(name)
                env.step((yield prompt._replace(movers=[name])))
                repeats = 0
                for other, reward in env.rewards.items() if self.paid is not None else ():
                    self.paid[other] += reward  # type: ignore[index]
                continue
            if name not in gone:
                gone.add(name)
                yield prompt
            elif all(env.terminations[one] or env.truncations[one] for one in env.agents):
                return
            elif (repeats := repeats + 1) > len(env.possible_agents):
                raise InputError(
                    f"the env keeps turning to {name}, whose episode is over. Begin its step with "
                    "self._was_dead_step(action) for such a player, as PettingZoo's envs do."
                )
            env.step(None)

    def unfinished(self, name: Any) -> Prompt:
        """For a player who has had no last prompt."""
        env = self._env
        observation = env.observe(name) if name in env.agents else None
        reward, truncated = env._cumulative_rewards.get(name, 0), env.truncations.get(name, False)
        terminated = env.terminations.get(name, False) or not truncated
        return Prompt(name, observation, reward, env.infos.get(name), terminated, truncated)


class Parallel:
    """Its players take turns at choosing, and none sees what another has chosen."""

    paid = None

    def __init__(self, env: Any) -> None:
        self._env = env
        self._unpaid: dict[Any, Any] = {}
        self._seen: dict[Any, Any] = {}

    def play(self, seed: int | None, options: Any) -> Prompts:
        env, self._unpaid, idle = self._env, {}, 0
        result = env.reset(seed=seed, options=options)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise InputError("the env's reset must return (observations, infos), each by player.")
        (self._seen, self._infos), done = result, list[Any]()
        while living := [name for name in env.agents if name not in done]:
            actions: dict[Any, Any] = {}
            for name in (movers := [one for one in living if one in self._seen]):
                actions[name] = yield self._prompt(name)._replace(movers=() if actions else movers)
            if (idle := 0 if actions else idle + 1) > MOST_IDLE_STEPS:
                raise InputError("the env has players, but gives none of them an observation.")
            self._seen, rewards, terminated, truncated, self._infos = env.step(actions)
            for name, reward in rewards.items():
                self._unpaid[name] = self._unpaid.get(name, 0) + reward
            done = [
                one for one in terminated | truncated if terminated.get(one) or truncated.get(one)
            ]
            for name in done:
                yield self._prompt(name, terminated.get(name, False), truncated.get(name, False))

    def unfinished(self, name: Any) -> Prompt:
        return self._prompt(name, terminated=True)

    def _prompt(self, name: Any, terminated: bool = False, truncated: bool = False) -> Prompt:
        reward, info = self._unpaid.pop(name, 0), (self._infos or {}).get(name)
        return Prompt(name, self._seen.get(name), reward, info, terminated, truncated)


def _in_order(observation: Any, reward: Any, terminated: bool, truncated: bool, info: Any) -> Any:
    return observation, reward, info, terminated, truncated
