"""`python -m distrl.precompile` fills numba's cache, so that the first run starts quickly."""

import numpy as np
import torch

from distrl.config.settings import LearnerSettings
from distrl.networks.ensemble import Ensemble
from distrl.networks.optimizer import Optimizer
from distrl.networks.tape.accelerator import EAGER_CALLS, Accelerator
from distrl.replay.tree import SumTree


def main() -> None:
    tree = SumTree(1)
    tree.set(np.zeros(1, int), np.ones(1))
    tree.find(np.zeros(1))
    network = Ensemble(1, [4, 64, 64, 1], layer_norm=True)
    (optimizer := Optimizer(network.parameters(), LearnerSettings())).compile()
    update = Accelerator(network).taped(lambda rows: optimizer.minimize(network(rows).sum()))
    for _ in range(EAGER_CALLS + 2):
        update(torch.randn(64, 4))


if __name__ == "__main__":
    main()
