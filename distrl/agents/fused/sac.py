"""The updates of SAC, where its encoder has nothing to learn."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from distrl.agent import Batch, Tensors, Update
from distrl.agents.sac import LOG_STD_HIGH, LOG_STD_LOW, Sac, SacLearner
from distrl.arrays import Array
from distrl.networks.encoders import Towers

_SPAN = LOG_STD_HIGH - LOG_STD_LOW
_CONSTANT = math.log(math.tau) / 2 + math.log(4)


def work(agent: Sac, learner: SacLearner) -> list[Callable[[Any], Update]] | None:
    policy = learner.policy
    is_plain = isinstance(policy.encoder.body, Towers) and not policy.encoder.convolutions()
    if not (is_plain and learner.log_temperature.is_cpu) or policy.critics.bf16:
        return None
    fused = _Fused(agent, learner)
    return [fused.update, fused.update_actor]


class _Drawn(NamedTuple):
    action: Array
    log_prob: Array
    offset: Array
    """From the mean, before the tanh."""
    sigmoid: Array
    """Where the deviation's logarithm lies in its range."""


class _Fused:
    def __init__(self, agent: Sac, learner: SacLearner) -> None:
        from distrl.networks.fused.ensembles import FusedEnsemble
        from distrl.networks.fused.readers import reader_for

        policy, size = learner.policy, agent.learner_settings.batch_size
        self._settings, self._learner, self._width = agent.settings, learner, policy.encoder.width
        self._actor = FusedEnsemble(policy.actor, size, learner.actor_optimizer.gradients)
        self._critics = FusedEnsemble(policy.critics, size, learner.optimizer.gradients)
        self._target = FusedEnsemble(cast(Any, learner.target.module), size)
        self._read, features = reader_for(policy.encoder, size, torch.float32)
        self._features, self._log_temperature = features.numpy(), learner.log_temperature.detach()

    # What is not finite is reported by the learner, in better words than a warning's.
    @np.errstate(all="ignore")
    def update(self, batch: Batch) -> Update:
        optimizer, drawn = self._learner.optimizer, self._sample(batch.next_observation)
        next_q = self._q(self._target, drawn.action)
        soft_value = (self._shares(next_q) * next_q).sum(0) - self._temperature * drawn.log_prob
        target = batch.reward.numpy() + batch.discount.numpy() * soft_value
        self._read(batch.observation)
        error = (q := self._q(self._critics, batch.action.numpy())) - target
        clipped = error.clip(-1, 1) if self._settings.loss == "huber" else error
        gradient = clipped * (batch.importance.numpy() / len(target))
        self._critics.backward(gradient[:, :, None])
        optimizer.descend()
        loss, value = float(np.vdot(gradient, error - clipped / 2)), float(q.sum()) / q.size
        metrics: Any = {"loss": loss, "value": value, "gradient_norm": optimizer.gradient_norm}
        return Update(torch.from_numpy(np.abs(error).sum(0) / 2), metrics)

    @np.errstate(all="ignore")
    def update_actor(self, batch: Batch) -> Update:
        optimizer, temperature = self._learner.actor_optimizer, self._temperature
        action, log_prob, offset, sigmoid = self._sample(batch.observation)
        shares, (count, size) = self._shares(q := self._q(self._critics, action)), action.shape
        by_action = self._critics.input_gradient(shares[:, :, None], self._width)
        by_mean = 2 * temperature * action - by_action * (1 - action * action)
        by_spread = (by_mean * offset - temperature) * (_SPAN * sigmoid * (1 - sigmoid))
        self._actor.backward(np.hstack([by_mean, by_spread]) / count)
        entropy = -float(log_prob.sum()) / count
        excess = entropy - self._settings.target_entropy * size
        optimizer.gradients[self._learner.log_temperature].fill_(excess)
        optimizer.descend()
        loss = -temperature * entropy - float(np.vdot(shares, q)) / count
        return Update(metrics={"actor_loss": loss, "entropy": entropy, "temperature": temperature})

    @property
    def _temperature(self) -> float:
        return float(np.exp(self._log_temperature.item()))

    def _sample(self, observation: Tensors) -> _Drawn:
        self._read(observation)
        self._actor.inputs[:] = self._features
        outputs = self._actor.forward()[0]
        size = outputs.shape[1] // 2
        noise, sigmoid = (
            torch.randn(len(outputs), size).numpy(),
            1 / (1 + np.exp(-1 - outputs[:, size:])),
        )
        log_std = LOG_STD_LOW + _SPAN * sigmoid
        drawn = outputs[:, :size] + (offset := np.exp(log_std) * noise)
        distance = np.abs(drawn)
        terms = 2 * (distance + np.log(1 + np.exp(-2 * distance))) - noise * noise / 2 - log_std
        return _Drawn(np.tanh(drawn), np.einsum("ba->b", terms) - size * _CONSTANT, offset, sigmoid)

    def _q(self, critics: Any, action: Array) -> Array:
        """[2, B], on the features that were read last."""
        critics.inputs[:, : self._width], critics.inputs[:, self._width :] = self._features, action
        return critics.forward()[:, :, 0]  # type: ignore[no-any-return]

    def _shares(self, q: Array) -> Array:
        """Of each critic in the pessimistic value."""
        shares: Array = 0.5 + self._settings.pessimism / 2 * np.sign(q[::-1] - q)
        return shares
