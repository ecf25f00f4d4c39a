"""Times the learner alone, on one fixed batch. Needs neither Ray nor Gymnasium.

    python scripts/bench/learner.py bench-cnn learner.device=cuda learner.batch_size=512

On a GPU, it replays the updates as a graph unless learner.cuda_graph=false. It prints updates per
second.
"""

import argparse
import sys
import time
from pathlib import Path

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from distrl import registry
from distrl.agent import Batch
from distrl.agent.algorithm import AgentSpec
from distrl.agent.builder import Builder
from distrl.config.settings import Config
from distrl.envs.spaces.actions import ContinuousActions, DiscreteActions
from distrl.envs.spaces.codec import Codec
from distrl.envs.spaces.parts import Part
from distrl.networks import devices
from distrl.networks.tape.accelerator import EAGER_CALLS
from distrl.registry import read_config
from distrl.roles.learner.capture import capture

SPACES = {
    "CartPole-v1": Codec(
        (Part((), "vector", (4,), "float32"),), DiscreteActions((), "int64", (0,), (2,))
    ),
    "HalfCheetah-v5": Codec(
        (Part((), "vector", (17,), "float32"),),
        ContinuousActions((6,), "float32", (-1.0,) * 6, (1.0,) * 6),
    ),
    "Pendulum-v1": Codec(
        (Part((), "vector", (3,), "float32"),), ContinuousActions((1,), "float32", (-2.0,), (2.0,))
    ),
}
ATARI = Codec(
    (Part((), "image", (84, 84), "uint8", scale=1 / 255),),
    DiscreteActions((), "int64", (0,), (6,)),
    4,
)


def random_batch(codec: Codec, size: int, device: torch.device) -> Batch:
    rng = np.random.default_rng(0)

    def observation() -> dict[str, np.ndarray]:
        return {
            part.key: (rng.random((size, codec.stack, *part.shape)) / part.scale).astype(part.dtype)
            for part in codec.parts
        }

    fields = {name: rng.random(size, np.float32) for name in ("reward", "discount", "importance")}
    fields["action"] = codec.actions.random(rng, size)
    now, then, others = devices.Transfer(device).send(observation(), observation(), fields)
    return Batch(now, then, **others)


def updates_per_second(
    agent: Builder, config: Config, device: torch.device, seconds: float
) -> float:
    model = agent.model(device)
    model.use_precision(config.learner.precision, config.learner.batch_size)
    graph = device.type == "cuda" and bool(config.learner.cuda_graph) and not agent.why_eager
    trainer = agent.trainer(model, graph)
    batch = random_batch(agent.spec.codec, config.learner.batch_size, device)
    update, at_once = trainer.update, 10 if device.type == "cpu" else 200
    if graph:
        capture(model, trainer, batch, 0)

    def some_updates() -> None:
        torch.stack([update(batch, 0) for _ in range(at_once)]).cpu()

    for _ in range(2 * EAGER_CALLS // at_once + 2):  # Periodic work is recorded later.
        some_updates()
    count, started = 0, time.perf_counter()
    while time.perf_counter() - started < seconds:
        some_updates()
        count += at_once
    return count / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", help="on an env of SPACES, or else with Pong's spaces")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--seconds", type=float, default=5)
    arguments = parser.parse_args()
    config = read_config(arguments.config, arguments.overrides)
    agent = registry.build(
        AgentSpec(config.agent, config.network, SPACES.get(config.env.id, ATARI), config.learner)
    )
    device = config.learner.device
    device = torch.device(device.replace("auto", "cpu" if devices.why_missing("cuda") else "cuda"))
    torch.set_num_threads(1 if config.learner.threads == "auto" else config.learner.threads)
    with devices.arithmetic(device, config.learner.precision):
        print(updates_per_second(agent, config, device, arguments.seconds))


if __name__ == "__main__":
    main()
