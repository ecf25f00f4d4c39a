"""Turning a trainer's update into a graph, and proving that the graph does the same."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map

from distrl.agent import Update
from distrl.agent.model import Model
from distrl.agent.trainer import Trainer, Work
from distrl.arrays import Array, State
from distrl.errors import UserCodeError, first_line, raised_line
from distrl.networks import devices, graphs
from distrl.networks.optimizer import Optimizer

TOLERANCE = 0.01
"""Of the change that an eager update makes to an array. Sums may be taken in another order."""


class NotCaptured(Exception):
    """The message is a clause that says why."""


def capture(model: Model, trainer: Trainer, batch: Any, clock: int) -> None:
    """Puts graphs in the place of the trainer's work, or raises `NotCaptured`.

    Either way, the model, the trainer and the random state are left as they were.
    """
    device, eager = batch.action.device, trainer.work
    if not all(isinstance(one, Optimizer) for one in trainer.optimizers.values()):
        raise NotCaptured("a graph can hold the agent's own optimizer, and none of torch.optim")

    def save() -> State:
        random = devices.generator(device).get_state()
        return {"model": model.state_dict(), "trainer": trainer.state_dict(), "random": random}

    def load(state: State) -> None:
        model.load_state_dict(state["model"])
        trainer.load_state_dict(state["trainer"])
        devices.generator(device).set_state(state["random"])

    def outcome(before: State, steps: int, work: list[Work]) -> State:
        load(before)
        trainer.work = work
        priorities = trainer.update(batch, steps, all_due=True)
        return save() | {"priorities": 0.0 if priorities is None else priorities.cpu().numpy()}

    first = state = save()
    try:
        outcome(first, clock, eager)  # So that the schedules are captured where they are now.
        replayed = _graphs(eager, batch)
        # The schedules go to both their ends, since one replay would not show a frozen number.
        for steps in (clock, 0, 2**62):
            expected, found = outcome(state, steps, eager), outcome(state, steps, replayed)
            _compare(state | {"priorities": 0.0}, expected, found)
            state = found
    finally:
        trainer.work = eager
        load(first)
    trainer.work = replayed


def _graphs(work: list[Work], example: Any) -> list[Work]:
    """All read one fixed batch, which the first fills. A replay overwrites its last results."""
    fixed, device = tree_map(torch.clone, example), example.action.device
    inputs = tree_leaves(fixed)

    def replay(graph: graphs.Graph, results: Update, is_first: bool, batch: Any) -> Update:
        if is_first:
            torch._foreach_copy_(inputs, tree_leaves(batch))
        graph.replay()
        return results

    replays: list[Work] = []
    for one in work:
        graph = graphs.KINDS[device.type](device)
        try:
            with graphs.unvalidated_distributions():
                results = graph.capture(functools.partial(one, fixed))
        except UserCodeError as error:
            raise NotCaptured(f"the capture failed in your code ({raised_line(error)})") from None
        except RuntimeError as error:
            raise NotCaptured(f"the capture failed ({first_line(error)})") from None
        replays.append(functools.partial(replay, graph, results, not replays))
    return replays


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
