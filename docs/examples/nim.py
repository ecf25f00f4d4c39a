"""Nim: the players take turns to remove 1 to 3 sticks, and whoever takes the last one wins."""

from typing import ClassVar

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv


class Nim(AECEnv):
    metadata: ClassVar = {"name": "nim"}
    possible_agents = ("first", "second")

    def observation_space(self, agent):
        return spaces.Dict(observation=spaces.Discrete(22), action_mask=spaces.MultiBinary(3))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.sticks, self.agents = 21, list(self.possible_agents)
        self.agent_selection = self.agents[0]
        self.rewards = dict.fromkeys(self.agents, 0)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos = {name: {} for name in self.agents}

    def observe(self, agent):
        return {"observation": self.sticks, "action_mask": np.arange(3) < self.sticks}

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            self._was_dead_step(action)
            return
        self.agent_selection = other = self.agents[mover == "first"]
        self.sticks -= action + 1
        if self.sticks == 0:
            self.rewards = {mover: 1, other: -1}
            self.terminations = dict.fromkeys(self.agents, True)
            self._accumulate_rewards()


def person(observation, action_mask):
    """Asks in the terminal."""
    allowed = [str(action + 1) for action in np.flatnonzero(action_mask)]
    question = f"There are {observation['observation']} sticks. Take {' or '.join(allowed)}: "
    while (answer := input(question).strip()) not in allowed:
        pass
    return int(answer) - 1
