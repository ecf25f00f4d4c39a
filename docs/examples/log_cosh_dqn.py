"""The built-in DQN with another loss.

distrl train cartpole agent.name=log_cosh_dqn.py:LogCoshDqn
"""

import math

import torch

from distrl.agents import Dqn


class LogCoshDqn(Dqn):
    def loss(self, error):
        return torch.logaddexp(error, -error) - math.log(2)
