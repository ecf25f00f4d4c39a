"""Writing an agent: a policy, a learner, and the kind of data that it learns from.

All that this module exports is public. Shapes use B for the envs or the batch. A discrete action
is an index, [B]. A continuous one is [B, action_size], and runs from −1 to 1 whatever the env's
bounds. A factored one is [B, action_size] too: an index for each discrete element, as a float, and
then the continuous elements.
"""

from distrl.agent.algorithm import Agent
from distrl.agent.functions import (
    TdSettings,
    epsilon_greedy,
    gae,
    held_actions,
    held_epsilon_greedy,
    masked,
    standardized,
    td_loss,
)
from distrl.agent.modules import LearnerModule, PolicyModule, Step, Update
from distrl.agent.progress import Progress
from distrl.config.epsilon import Epsilon, Ladder, epsilons
from distrl.config.values import (
    Count,
    Fraction,
    NonNegative,
    Number,
    Position,
    Positive,
    Schedule,
    Whole,
    value_at,
)
from distrl.errors import InputError
from distrl.networks.encoders import Tensors
from distrl.networks.heads import SquashedGaussian
from distrl.networks.memory import Gru
from distrl.networks.target import Target
from distrl.networks.values import Atoms, ReturnScale
from distrl.replay.kinds.episodes import EpisodeBatch, Episodes
from distrl.replay.kinds.rollouts import Minibatch, RolloutBatch, Rollouts
from distrl.replay.kinds.sequences import SequenceBatch, Sequences
from distrl.replay.kinds.transitions import Batch, Transitions

__all__ = [
    "Agent",
    "Atoms",
    "Batch",
    "Count",
    "EpisodeBatch",
    "Episodes",
    "Epsilon",
    "Fraction",
    "Gru",
    "InputError",
    "Ladder",
    "LearnerModule",
    "Minibatch",
    "NonNegative",
    "Number",
    "PolicyModule",
    "Position",
    "Positive",
    "Progress",
    "ReturnScale",
    "RolloutBatch",
    "Rollouts",
    "Schedule",
    "SequenceBatch",
    "Sequences",
    "SquashedGaussian",
    "Step",
    "Target",
    "TdSettings",
    "Tensors",
    "Transitions",
    "Update",
    "Whole",
    "epsilon_greedy",
    "epsilons",
    "gae",
    "held_actions",
    "held_epsilon_greedy",
    "masked",
    "standardized",
    "td_loss",
    "value_at",
]
