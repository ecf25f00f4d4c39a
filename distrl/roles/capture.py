"""Turning a trainer's update into a graph, and proving that the graph does the same."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from distrl.agents.contract import Batch, CapturableTrainer, Model, Step
from distrl.arrays import Array, State
from distrl.errors import UserCodeError, first_line
from distrl.networks import devices, graphs

TOLERANCE = 0.01
"""Of the change that an eager update makes to an array. Sums may be taken in another order."""


class NotCaptured(Exception):
    """The message is a clause that says why."""


class CapturedStep:
    """A trainer's `step`, replayed. Each batch is copied into the tensors that were captured."""

    def __init__(self, step: Step, example: Batch) -> None:
        batch, device = tree_map(torch.clone, example), example.reward.device
        self._inputs, self._graph = tree_leaves(batch), graphs.KINDS[device.type](device)
        self._results = self._graph.capture(lambda: step(batch))

    def __call__(self, batch: Batch) -> tuple[Tensor, ...]:
        torch._foreach_copy_(self._inputs, tree_leaves(batch))
        self._graph.replay()
        errors, *others = self._results
        return errors.clone(), *others


def captured(model: Model, trainer: CapturableTrainer, batch: Batch, env_steps: int) -> Step:
    """Raises `NotCaptured`. Either way, the model, the trainer and the random state are kept."""
    device = batch.reward.device

    def save() -> State:
        random = devices.random_state(device)
        return {"model": model.state_dict(), "trainer": trainer.state_dict(), "random": random}

    def load(state: State) -> None:
        model.load_state_dict(state["model"])
        trainer.load_state_dict(state["trainer"])
        devices.set_random_state(device, state["random"])

    def outcome(before: State, steps: int, step: Step | None) -> State:
        load(before)
        errors = trainer.update(batch, steps, step).cpu().numpy()
        return save() | {"errors": errors}

    first = state = save()
    try:
        trainer.update(batch, env_steps)  # So that the schedules are captured where they are now.
        step = _capture(trainer, batch)
        # The schedules go to both their ends, since one replay would not show a frozen number.
        for steps in (env_steps, 0, 2**62):
            eager = outcome(state, steps, None)
            replayed = outcome(state, steps, step)
            _compare(state | {"errors": 0.0}, eager, replayed)
            state = replayed
    finally:
        load(first)
    return step


def _capture(trainer: CapturableTrainer, batch: Batch) -> Step:
    try:
        return CapturedStep(trainer.step, batch)
    except UserCodeError as error:
        raise NotCaptured(f"the capture failed in your code ({_last_line(error)})") from None
    except RuntimeError as error:
        raise NotCaptured(f"the capture failed ({first_line(error)})") from None


def _compare(before: State, eager: State, replayed: State) -> None:
    starts, found = dict(_leaves(before)), dict(_leaves(replayed))
    for name, expected in _leaves(eager):
        # An update that diverges is no fault of the graph's, and the learner reports it.
        if name.startswith("random") or not np.isfinite(expected).all():
            continue
        change, error = (np.linalg.norm(one[name] - expected) for one in (starts, found))
        if not error <= TOLERANCE * change:
            raise NotCaptured(f"a replay of the graph and an eager update differ in {name}")


def _leaves(value: Any, name: str = "") -> Iterator[tuple[str, Array]]:
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(inner, f"{name}.{key}".lstrip("."))
    else:
        yield name, np.asarray(value, np.float32)


def _last_line(error: Exception) -> str:
    raised = [line for line in str(error).splitlines() if "Error: " in line]
    return f"{raised[-1]:.200}" if raised else first_line(error)
