"""`python -m distrl.precompile` fills numba's cache, so that the first run starts quickly."""

import numpy as np
import torch

from distrl.config.settings import LearnerSettings, NetworkSettings
from distrl.envs.spaces.actions import DiscreteActions
from distrl.envs.spaces.codec import Codec, Part
from distrl.networks.fused.passes import FusedNetwork
from distrl.networks.network import Network
from distrl.networks.optimizer import Optimizer
from distrl.replay.tree import SumTree

VECTOR = Part((), "vector", (2,), "float32")
PICTURE = Part((), "image", (36, 36), "uint8")
STACK = 4


def main() -> None:
    tree = SumTree(1)
    tree.set(np.zeros(1, int), np.ones(1))
    tree.find(np.zeros(1))
    for part, layer_norm, bf16 in [
        (VECTOR, True, False),
        (PICTURE, False, False),
        (PICTURE, False, True),
    ]:
        codec = Codec((part,), DiscreteActions((), "int64", (0,), (2,)), STACK)
        network = Network(codec, NetworkSettings(layer_norm=layer_norm), outputs=2)
        network.bf16 = bf16
        optimizer = Optimizer(network.parameters(), LearnerSettings())
        fused = FusedNetwork(network, 2, optimizer.gradients)
        frames = torch.from_numpy(np.zeros((2, STACK, *part.shape), part.dtype))
        fused.backward(fused.forward({part.key: frames}))
        optimizer.compile()
        optimizer.descend()


if __name__ == "__main__":
    main()
