"""Bringing the policies and checkpoints of earlier formats to today's, one format at a time."""

import math
from collections.abc import Callable

from torch import nn

from distrl.arrays import Array, State

_FORMAT_1_NETWORKS = ("dqn", "naf", "reinforce")
_EPISODIC = ("mfec", "nec")


def policy_arrays(version: int, agent: object, arrays: dict[str, Array]) -> dict[str, Array]:
    """Until these formats, these agents' networks were not inside a policy."""
    if version == 1 and agent in _FORMAT_1_NETWORKS:
        return {f"{'head' if k == 'log_std' else 'network'}.{k}": v for k, v in arrays.items()}
    if version < 3 and agent in _EPISODIC:
        return {
            name if name.startswith(("dictionaries/", "_")) else f"network.{name}": one
            for name, one in arrays.items()
        }
    return arrays


def checkpoint_states(
    version: int, agent: str, states: State, make_policy: Callable[[], nn.Module]
) -> State:
    """`states` are those of the `coordinator`, the `learner` and the `run`."""
    coordinator, learner, run = (states[role] for role in ("coordinator", "learner", "run"))
    if version >= 3:
        return states
    trainer = learner["trainer"]
    if version == 1:
        trainer = _trainer_from_1(agent, trainer, learner["updates"], make_policy())
    if agent in _EPISODIC:
        trainer = _episodic_trainer_from_2(trainer, learner["updates"])
    model = policy_arrays(version, agent, learner["model"])
    return {
        "coordinator": _coordinator_from_2(coordinator),
        "learner": learner | {"model": model, "trainer": trainer},
        "run": run | {"next_restart": run["lives"]},
    }


def _trainer_from_1(agent: str, trainer: State, updates: int, policy: nn.Module) -> State:
    if agent == "nec":
        network = policy.get_submodule("network")
        return trainer | {"optimizer": _by_name(trainer["optimizer"], network, "")}
    if agent not in _FORMAT_1_NETWORKS:
        return trainer
    target = policy_arrays(1, agent, trainer.get("target", {}))
    return {
        "updates": updates,
        "module": {f"target.module.{name}": one for name, one in target.items()},
        "optimizers": {"optimizer": _by_name(trainer["optimizer"], policy, "policy.")},
    }


def _episodic_trainer_from_2(trainer: State, updates: int) -> State:
    arrays = {f"mean_squares/{i}": one for i, one in enumerate(trainer.get("mean_squares", []))}
    for action, writer in enumerate(trainer["keepers"]):
        arrays |= {f"writers/{action}/{name}": one for name, one in writer.items()}
    moments = {f"policy.network.{k}": v for k, v in trainer.get("optimizer", {}).items()}
    return {"updates": updates, "module": arrays, "optimizers": {"optimizer": moments}}


def _coordinator_from_2(state: State) -> State:
    """A score was a bare mean, and one that reached the mark was confirmed."""
    scores = state["scores"]
    score = None if scores["score"] is None else {"mean": scores["score"]}
    flags = dict.fromkeys(scores["info_keys"], True)
    new = {"score": score, "confirmed": score, "info_flags": flags, "longest": [0, 0.0]}
    new |= {"latest_info": [], "ratings": [], "rating": None}
    extras = {f"columns/{name}": f"columns/extras/{name}" for name in ("key", "hash")}
    queue = [
        {extras.get(name, name): one for name, one in chunk.items()}
        for chunk in state["pace"].get("queue", [])
    ]
    return state | {
        "progress": state["env_steps"],
        "ranges": {},
        "scores": {"random": [], "noted": []} | scores | new,
        "schedule": {"exact_period": None} | state["schedule"],
        "pace": {"queue": queue},
    }


def _by_name(flat: State, module: nn.Module, prefix: str) -> State:
    """Format 1 has one buffer for each moment. A parameter starts at a multiple of 16 in it, and
    one of four axes has its channels last. RMSprop's `mean` is empty."""
    named, start = {}, 0
    for name, parameter in module.named_parameters():
        if not parameter.requires_grad:
            continue
        slots, shape, size = {"steps": flat["steps"]}, parameter.shape, parameter.numel()
        for slot in ("mean", "mean_square"):
            if len(values := flat[slot][start : start + size]) != size:
                continue
            if len(shape) == 4:
                values = values.reshape(shape[0], *shape[2:], shape[1]).transpose(0, 3, 1, 2)
            slots[slot] = values.reshape(shape)
        named[prefix + name], start = slots, start + math.ceil(size / 16) * 16
    return named
