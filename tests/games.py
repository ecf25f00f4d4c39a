"""Small games of several players, under both of PettingZoo's APIs."""

import time

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

# For each tick: who decides, what each player is then paid, and whose episodes end and how.
RELAY = [
    ("ab", {"a": 1, "b": 2}, {}),
    ("a", {"a": 4, "b": 8}, {"a": "terminated"}),
    ("bc", {"b": 16, "c": 32}, {}),
    ("ac", {"a": 64, "b": 128, "c": 256}, {"a": "terminated", "b": "terminated", "c": "truncated"}),
]
# For each player: the tick of each decision, its reward, the tick that follows, and any end.
RELAY_STEPS = {
    0: [(0, 1, 1, ""), (1, 4, 2, "terminated"), (3, 64, 4, "terminated")],
    1: [(0, 2 + 8, 2, ""), (2, 16 + 128, 4, "terminated")],
    2: [(2, 32, 3, ""), (3, 256, 4, "truncated")],
}


class Relay:
    """`b` is paid out of turn, `c` joins late, and `a` leaves and comes back. All see the tick."""

    metadata, possible_agents, render_mode = {}, ("a", "b", "c"), None

    def observation_space(self, agent):
        return spaces.Box(0, 9, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def observe(self, agent):
        return np.float32([self.tick])


class ParallelRelay(Relay, ParallelEnv):
    def reset(self, seed=None, options=None):
        self.tick, self.agents = 0, ["a", "b"]
        return {name: self.observe(name) for name in self.agents}, {}

    def step(self, actions):
        deciding, rewards, ends = RELAY[self.tick]
        assert sorted(actions) == list(deciding)
        self.tick += 1
        due = RELAY[self.tick][0] if self.tick < len(RELAY) else ""
        self.agents = sorted({*self.agents, *due} - ends.keys())
        flags = ({k: ends.get(k) == how for k in rewards} for how in ("terminated", "truncated"))
        return {name: self.observe(name) for name in (*due, *ends)}, rewards, *flags, {}


class TurnRelay(Relay, AECEnv):
    def reset(self, seed=None, options=None):
        self.tick, self.agents = 0, []
        self.rewards, self._cumulative_rewards = {}, {}
        self.terminations, self.truncations, self.infos = {}, {}, {}
        self.begin()

    def begin(self):
        self.waiting = list(RELAY[self.tick][0]) if self.tick < len(RELAY) else []
        for name in (one for one in self.waiting if one not in self.agents):
            self.agents.append(name)
            self.rewards[name] = self._cumulative_rewards[name] = 0
            self.terminations[name], self.truncations[name], self.infos[name] = False, False, {}
        self.agent_selection = self.waiting[0] if self.waiting else None

    def step(self, action):
        if self.terminations[name := self.agent_selection] or self.truncations[name]:
            self._was_dead_step(action)
            return
        self._cumulative_rewards[name] = 0
        self._clear_rewards()
        self.waiting.remove(name)
        if self.waiting:
            self.agent_selection = self.waiting[0]
            return
        _, rewards, ends = RELAY[self.tick]
        self.rewards |= rewards
        self._accumulate_rewards()
        for name, how in ends.items():
            (self.terminations if how == "terminated" else self.truncations)[name] = True
        self.tick += 1
        self.begin()
        self._deads_step_first()


class Echo(ParallelEnv):
    """One round. Each player sees the same cue in its own way, and all are paid for each hit."""

    metadata = {"render_fps": 5}  # noqa: RUF012
    possible_agents = ("small", "large")

    def __init__(self, small="discrete", large="discrete", seconds=0, render_mode=None):
        self.seconds, self.render_mode = seconds, render_mode
        self.actions = {
            "small": spaces.Discrete(2, start=5) if small == "discrete" else spaces.Box(4, 7, (1,)),
            "large": spaces.Discrete(4) if large == "discrete" else spaces.Box(-1, 2, (large,)),
        }

    def observation_space(self, agent):
        return spaces.Discrete(2) if agent == "small" else spaces.Box(0, 1, (3,))

    def action_space(self, agent):
        return self.actions[agent]

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.agents, self.cue = list(self.possible_agents), int(self.rng.integers(2))
        return self.observations(), {}

    def observations(self):
        return {"small": self.cue, "large": np.float32([1, 0, self.cue])}

    def state(self):
        return np.float32([self.cue])

    def step(self, actions):
        time.sleep(self.seconds)
        assert all(self.actions[name].contains(action) for name, action in actions.items())
        wanted = {"small": 5 + self.cue, "large": 1 - self.cue}
        hits = sum(abs(np.ravel(actions[name])[0] - wanted[name]) < 0.5 for name in actions)
        names, self.agents = self.agents, []
        flags = dict.fromkeys(names, True), dict.fromkeys(names, False)
        return self.observations(), dict.fromkeys(names, hits), *flags, {"small": {"hits": hits}}

    def render(self):
        return np.full((16, 16, 3), 200 * self.cue, np.uint8)


class Selfish(Echo):
    def step(self, actions):
        observations, _, *others = super().step(actions)
        return observations, {"small": 1, "large": self.cue}, *others
