"""The built-in algorithms. Those that this module exports are public, and may be subclassed."""

from distrl.agents.bc import Bc
from distrl.agents.dqn import Dqn
from distrl.agents.iql import Iql
from distrl.agents.iqn import Iqn
from distrl.agents.mfec import Mfec
from distrl.agents.naf import Naf
from distrl.agents.nec import Nec
from distrl.agents.ppo import Ppo
from distrl.agents.ppo_lagrangian import PpoLagrangian
from distrl.agents.r2d2 import R2d2
from distrl.agents.reinforce import Reinforce
from distrl.agents.sac import Sac
from distrl.agents.xqc import Xqc

__all__ = [
    "Bc",
    "Dqn",
    "Iql",
    "Iqn",
    "Mfec",
    "Naf",
    "Nec",
    "Ppo",
    "PpoLagrangian",
    "R2d2",
    "Reinforce",
    "Sac",
    "Xqc",
]
