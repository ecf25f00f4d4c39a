"""The updates of DQN and NAF."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from distrl.agent import Agent, Batch, Tensors, Update
from distrl.agents import dqn, naf
from distrl.arrays import MASK, Array

Forward = Callable[[Tensors], Array]
Errors = tuple[Array, Array, Array]
"""The TD errors, the values to log, and each error's derivative by the online head's outputs."""


def work(agent: Agent, learner: Any) -> list[Callable[[Any], Update]] | None:
    from distrl.networks.fused.passes import FusedNetwork, is_plain

    if not is_plain(learner.policy.network):
        return None
    size, optimizer = agent.learner_settings.batch_size, learner.optimizer
    online = FusedNetwork(learner.policy.network, size, optimizer.gradients)
    target = FusedNetwork(learner.target.network, size)
    # Each write to the target network moves this counter on.
    watched, seen = learner.target.network.head.weight, -1
    if isinstance(agent, dqn.Dqn):
        errors = functools.partial(_dqn_errors, agent.settings)
    else:
        errors = functools.partial(
            _naf_errors, np.divmod(learner.policy.places.numpy(), agent.action_size)
        )

    def update(batch: Batch) -> Update:
        nonlocal seen
        online.refresh()
        if seen != (seen := watched._version):
            target.refresh()
        # What is not finite is reported by the learner, in better words than a warning's.
        with np.errstate(all="ignore"):
            error, value, derivative = errors(online.forward, target.forward, batch)
            clipped = error.clip(-1, 1) if agent.settings.loss == "huber" else error
            gradient = clipped * batch.importance.numpy() / size
            online.backward(derivative * gradient[:, None])
            loss = float(gradient.dot(error - clipped / 2))
        optimizer.descend()
        norm = optimizer.gradient_norm
        metrics = {"loss": loss, "value": torch.from_numpy(value), "gradient_norm": norm}
        return Update(torch.from_numpy(error), metrics)

    return [update]


def _dqn_errors(settings: Any, online: Forward, target: Forward, batch: Batch) -> Errors:
    """The pass on `batch.observation` is the online network's last, as its backward pass needs."""
    following, action, dueling = batch.next_observation, batch.action.numpy(), settings.dueling
    rows, next_outputs = np.arange(len(action)), target(following)
    # V and the mean advantage are the same for all actions, so they do not sway the choice.
    ranking = (online(following) if settings.double else next_outputs)[:, int(dueling) :]
    if MASK in following:
        ranking = np.where(following[MASK].numpy(), ranking, -np.inf)
    next_value, actions = next_outputs[rows, ranking.argmax(axis=1) + dueling], ranking.shape[1]
    outputs = online(batch.observation)
    derivative = np.zeros(outputs.shape, np.float32)
    if dueling:
        next_value += next_outputs[:, 0] - np.einsum("ba->b", next_outputs[:, 1:]) / actions
        derivative[:, 1:], derivative[:, 0] = -1 / actions, 1
    derivative[rows, action + dueling] += 1
    target_q = batch.reward.numpy() + batch.discount.numpy() * next_value
    error = np.einsum("bo,bo->b", outputs, derivative) - target_q
    return error, outputs[:, 0] if dueling else outputs, derivative


def _naf_errors(places: Any, online: Forward, target: Forward, batch: Batch) -> Errors:
    """`places` holds the row and the column in L of each of the head's entries for it."""
    target_q = batch.reward.numpy() + batch.discount.numpy() * target(batch.next_observation)[:, 0]
    (rows, columns), outputs, size = places, online(batch.observation), batch.action.shape[1]
    value, mean = outputs[:, 0], np.tanh(outputs[:, 1 : 1 + size])
    squashed = np.tanh(outputs[:, 1 + size : 1 + 2 * size] / naf.LOG_BOUND)
    diagonal = np.exp(naf.LOG_BOUND * squashed)
    lower = np.zeros((len(outputs), size, size), np.float32)
    lower[:, rows, columns] = np.hstack([diagonal, outputs[:, 1 + 2 * size :]])
    offset = batch.action.numpy() - mean
    projected = np.einsum("bi,bij->bj", offset, lower)
    by_mean = np.einsum("bij,bj->bi", lower, projected) * (1 - mean**2)
    by_entry = -offset[:, rows] * projected[:, columns]
    by_entry[:, :size] *= diagonal * (1 - squashed**2)
    q = value - np.einsum("bj,bj->b", projected, projected) / 2
    return q - target_q, value, np.hstack([np.ones_like(by_mean[:, :1]), by_mean, by_entry])
