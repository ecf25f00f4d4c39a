"""`python -m distrl.precompile` fills numba's cache, so that the first run starts quickly."""

import numpy as np
import torch

from distrl.config.settings import NetworkSettings
from distrl.envs.codec import Choices, Codec, Part
from distrl.networks.fused import FusedNetwork
from distrl.networks.network import Network
from distrl.replay.tree import SumTree


def main() -> None:
    tree = SumTree(1)
    tree.set(np.zeros(1, int), np.ones(1))
    tree.find(np.zeros(1))
    codec = Codec((Part((), "vector", (2,), "float32"),), Choices((), "int64", (0,), (2,)))
    for layer_norm in (True, False):
        network = Network(codec, NetworkSettings(layer_norm=layer_norm), outputs=2)
        gradients: dict[torch.Tensor, torch.Tensor] = {
            one: torch.empty(one.shape) for one in network.parameters()
        }
        fused = FusedNetwork(network, 2, gradients)
        fused.backward(fused.forward({"observation": torch.zeros(2, 1, 2)}))


if __name__ == "__main__":
    main()
