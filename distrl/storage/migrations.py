"""Bringing the agents' arrays from earlier formats of policies and checkpoints to today's."""

import math

from torch import nn

from distrl.arrays import Array, State

_ON_POLICY_MODULES = ("dqn", "naf", "reinforce")


def policy_from_1(agent: object, arrays: dict[str, Array]) -> dict[str, Array]:
    """In format 1 these agents' networks were not inside a policy."""
    if agent not in _ON_POLICY_MODULES:
        return arrays
    return {
        f"{'head' if name == 'log_std' else 'network'}.{name}": one for name, one in arrays.items()
    }


def learner_from_1(agent: str, state: State, module: nn.Module) -> State:
    """`module` is that of the agent's model."""
    trainer = state["trainer"]
    if agent == "nec":
        trainer = trainer | {"optimizer": _by_name(trainer["optimizer"], module, "")}
    elif agent in _ON_POLICY_MODULES:
        target = policy_from_1(agent, trainer.get("target", {}))
        trainer = {
            "updates": state["updates"],
            "module": {f"target.module.{name}": one for name, one in target.items()},
            "optimizers": {"optimizer": _by_name(trainer["optimizer"], module, "policy.")},
        }
    return state | {"model": policy_from_1(agent, state["model"]), "trainer": trainer}


def scores_from_2(scores: State) -> State:
    """Formats 1 and 2 keep a score as a bare mean. One that reached the mark was confirmed."""
    score = None if scores["score"] is None else {"mean": scores["score"]}
    flags = dict.fromkeys(scores["info_keys"], True)
    new = {"score": score, "confirmed": score, "info_flags": flags, "longest": [0, 0.0]}
    return {"random": [], "noted": []} | scores | new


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
