"""Comparing what an agent computes on a device with what it computes on the CPU."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from distrl import seeds
from distrl.agent.builder import Builder
from distrl.arrays import Array, Observation
from distrl.errors import DistrlError, raised_line
from distrl.networks import devices
from distrl.networks.devices import CPU
from distrl.networks.state import to_arrays
from distrl.replay.chunk import Chunk
from distrl.roles.learner import rehearsal

ROWS = 5
OUTPUT_TOLERANCE, GRADIENT_TOLERANCE = 1e-3, 0.03
"""Of each array's norm. Rounding may switch a ReLU, which on a few rows shows in the gradient."""
NEGLIGIBLE = 1e-3
"""An array counts as having this share of the norm of them all. Some are only rounding errors."""


class Results(NamedTuple):
    outputs: dict[str, Array]
    gradients: dict[str, Array]
    """The first that each parameter got. Empty if they rest on noise of the device's own."""


def disagreement(agent: Builder, frames: Observation, device: torch.device) -> str | None:
    """How the policy's output or a gradient departs from the CPU's, as a clause.

    Both work in fp32, from the same weights and with the same noise. Rounding may also tip a choice
    between two actions, so only what departs with two seeds counts.
    """
    few = agent.spec.learner.model_copy(update={"batch_size": ROWS})
    with seeds.global_streams(), devices.arithmetic(device, "fp32"):
        agent = agent.with_spec(agent.spec._replace(learner=few))
        return _departure(agent, frames, device, 0) and _departure(agent, frames, device, 1)


def _departure(agent: Builder, frames: Observation, device: torch.device, seed: int) -> str | None:
    try:
        torch.default_generator.manual_seed(seed)
        behaviour = rehearsal.behaviour_of(agent, agent.model(), seed)
        chunk = rehearsal.played(agent, behaviour, frames)
        expected = _results(agent, frames, chunk, CPU, seed)
    except DistrlError:
        return None  # That is no fault of the device's. The run reports it, if it meets it too.
    try:
        found = _results(agent, frames, chunk, device, seed)
    except Exception as error:
        return f"the agent fails on it, though not on the CPU ({raised_line(error)})"
    if name := _differing(expected.outputs, found.outputs, OUTPUT_TOLERANCE):
        return f"the policy's {name} there differs from the CPU's"
    if found.gradients and (
        name := _differing(expected.gradients, found.gradients, GRADIENT_TOLERANCE)
    ):
        return f"the gradient of {name} there differs from the CPU's"
    return None


def _results(
    agent: Builder, frames: Observation, chunk: Chunk, device: torch.device, seed: int
) -> Results:
    seeds.seed_globals(np.random.default_rng(seed))
    model, gradients = agent.model(device), dict[str, Tensor]()
    trainer = agent.trainer(model, for_graph=True)

    def keep(name: str, gradient: Tensor | None) -> None:
        if gradient is not None:
            gradients.setdefault(name, gradient.detach().clone())

    for name, parameter in trainer.module.named_parameters():
        if parameter.requires_grad:
            parameter.register_hook(functools.partial(keep, name))
    behaviour = rehearsal.behaviour_of(agent, model, seed)
    with _NoiseFromCpu() as noise:  # type: ignore[no-untyped-call]
        action, columns = rehearsal.acted(agent, behaviour, frames, 0)
        rehearsal.learn_from(chunk, agent, trainer, device)
    trainer.metrics()
    return Results({"action": action} | columns, {} if noise.has_missed else to_arrays(gradients))


def _differing(expected: dict[str, Array], found: dict[str, Array], tolerance: float) -> str | None:
    """The name of the first array that does. What is not finite on the CPU says nothing."""
    finite = {k: v.astype(float) for k, v in expected.items() if np.isfinite(v).all()}
    norms = {name: np.linalg.norm(one) for name, one in finite.items()}
    floats = [norm for name, norm in norms.items() if expected[name].dtype.kind == "f"]
    least = NEGLIGIBLE * max(float(np.linalg.norm(floats)), 1e-3)
    for name, one in finite.items():
        if not np.linalg.norm(found.get(name, 0) - one) <= tolerance * (norms[name] + least):
            return name
    return None


class _NoiseFromCpu(TorchDispatchMode):
    """Draws on the CPU the random numbers that a device is asked for."""

    has_missed = False
    """Whether a kernel that the CPU lacks has drawn some of its own."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or torch would import its compiler, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [one for one in tree_leaves((args, kwargs)) if isinstance(one, Tensor)]
        device = kwargs.get("device") or (tensors[0].device if tensors else CPU)
        if device.type == "cpu" or torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        on_cpu, named = tree_map_only(Tensor, Tensor.cpu, (args, kwargs))
        try:
            drawn = func(*on_cpu, **named | ({"device": CPU} if "device" in named else {}))
        except (NotImplementedError, RuntimeError):
            before = devices.generator(device).get_state()
            drawn = func(*args, **kwargs)
            self.has_missed |= not before.equal(devices.generator(device).get_state())
            return drawn
        if func._schema.is_mutable:
            return kwargs.get("out", args[0]).copy_(drawn)
        return tree_map_only(Tensor, lambda one: one.to(device), drawn)
