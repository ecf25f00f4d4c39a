"""Learning from TD errors against a target network."""

from collections.abc import Callable
from typing import Annotated, Generic, Literal, Protocol, Self, TypeVar

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor

from distrl.agents.contract import Batch, Step
from distrl.agents.neural import N, NeuralModel
from distrl.arrays import Array, State
from distrl.config.settings import AgentSettings, LearnerSettings
from distrl.config.values import Conflict, Count, Positive, value_at
from distrl.networks.encoders import Tensors
from distrl.networks.network import Network
from distrl.networks.optimizer import Optimizer

Forward = Callable[[Tensors], Array]
Values = TypeVar("Values", Tensor, Array)
N_contra = TypeVar("N_contra", bound=Network, contravariant=True)


class TemporalSettings(AgentSettings):
    alternatives = ("target_every_updates", "tau")

    n_step: Annotated[Count, Field(le=10_000)] = 3
    """Rewards summed before bootstrapping."""
    loss: Literal["huber", "squared"] = "huber"
    """Half the squared TD error; `huber` makes it linear beyond 1."""
    target_every_updates: Count | None = None
    """Updates between copies to the target network. Setting it turns an inherited `tau` off."""
    tau: Annotated[Positive, Field(le=1)] | None = 0.005
    """The target network's soft step after each update. Setting it turns an inherited
    `target_every_updates` off. With both, the soft step is taken that seldom."""

    @model_validator(mode="after")
    def _target_moves(self) -> Self:
        if self.tau is None and self.target_every_updates is None:
            raise Conflict(
                "the target network would never move. Set agent.tau or agent.target_every_updates.",
                "tau",
                "target_every_updates",
            )
        return self


class Objective(Protocol[N_contra]):
    """An agent's TD error, twice: for autograd, and for networks that are passed by hand."""

    def error(self, online: N_contra, target: N_contra, batch: Batch) -> tuple[Tensor, Tensor]:
        """The TD errors [B], and the values to log."""

    def fused_error(
        self, online: Forward, target: Forward, batch: Batch
    ) -> tuple[Array, Array, Array]:
        """The same from the heads' outputs, and each error's derivative by its online outputs.

        The pass on `batch.observation` must be the online network's last.
        """


def item_loss(error: Tensor, kind: str) -> Tensor:
    """Loss per item, shape [B]."""
    gradient = loss_gradient(error, kind)
    return gradient * (error - gradient / 2)


def loss_gradient(error: Values, kind: str) -> Values:
    """The derivative of `item_loss`."""
    return error.clip(-1, 1) if kind == "huber" else error


class TemporalTrainer(Generic[N]):
    def __init__(
        self,
        model: NeuralModel[N],
        objective: Objective[N],
        settings: TemporalSettings,
        learner: LearnerSettings,
        fuse: bool = True,
    ) -> None:
        self.model, self.target = model, model.twin()
        self._objective, self._settings, self._lr = objective, settings, learner.lr
        self.optimizer = Optimizer(model.flat, learner)
        self._updates = 0
        self._rate, self._rate_steps = model.flat.values.new_zeros(()), -1
        self._latest: tuple[Tensor, ...] = ()
        self._fused = None
        # A graph holds only torch's own calls.
        if fuse and model.network.is_plain and learner.cuda_graph is not True:
            from distrl.networks.fused.passes import FusedNetwork

            self._fused = (
                FusedNetwork(model.network, learner.batch_size, self.optimizer.gradients),
                FusedNetwork(self.target.network, learner.batch_size),
            )

    def update(self, batch: Batch, env_steps: int, step: Step | None = None) -> Tensor:
        if self._updates == 0:
            # The normalisation has just seen its first data.
            self._move_target(1.0)
        if env_steps != self._rate_steps:
            self._rate.fill_(value_at(self._lr, env_steps))
            self._rate_steps = env_steps
        self._latest = (*(step or self.step)(batch), batch.weight)
        self._updates += 1
        if self._updates % (self._settings.target_every_updates or 1) == 0:
            self._move_target(self._settings.tau or 1.0)
        return self._latest[0]

    def step(self, batch: Batch) -> tuple[Tensor, ...]:
        """Returns the errors, and the values to log."""
        results = self._fused_gradient(batch) if self._fused else self._gradient(batch)
        self.optimizer.step(self._rate)
        return results

    def _move_target(self, share: float) -> None:
        self.target.flat.values.lerp_(self.model.flat.values, share)
        self._target_changed()

    def _target_changed(self) -> None:
        if self._fused:
            self._fused[1].refresh()

    def _gradient(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Of the mean of the weighted losses, whose own graph autograd is spared."""
        error, value = self._objective.error(self.model.network, self.target.network, batch)
        gradient = loss_gradient(error.detach(), self._settings.loss) * batch.weight
        self.optimizer.backward(error.dot(gradient.div_(len(gradient))))
        return error.detach(), value.detach()

    def _fused_gradient(self, batch: Batch) -> tuple[Tensor, Tensor]:
        assert self._fused is not None
        online, target = self._fused
        online.refresh()
        # What is not finite is reported by the learner, in better words than a warning's.
        with np.errstate(all="ignore"):
            error, value, derivative = self._objective.fused_error(
                online.forward, target.forward, batch
            )
            gradient = loss_gradient(error, self._settings.loss) * batch.weight.numpy() / len(error)
            online.backward(derivative * gradient[:, None])
        return torch.from_numpy(error), torch.from_numpy(value)

    def metrics(self) -> dict[str, float]:
        if not self._latest:
            return {}
        error, value, weight = self._latest
        loss = (weight * item_loss(error, self._settings.loss)).mean()
        numbers = torch.stack([loss, value.mean(), self.optimizer.gradient_norm]).tolist()
        return dict(zip(("loss", "value", "gradient_norm"), numbers, strict=True))

    def state_dict(self) -> State:
        return {
            "updates": self._updates,
            "target": self.target.state_dict(),
            "optimizer": self.optimizer.state_dict(),
        }

    def load_state_dict(self, state: State) -> None:
        self._updates = state["updates"]
        self.target.load_state_dict(state["target"])
        self._target_changed()
        self.optimizer.load_state_dict(state["optimizer"])
