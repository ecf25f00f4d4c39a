"""Learning from TD errors against a target network."""

from collections.abc import Callable
from typing import Annotated, Generic, Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from distrl.agents.contract import Batch
from distrl.agents.neural import N, NeuralModel
from distrl.arrays import State
from distrl.config.settings import AgentSettings, LearnerSettings
from distrl.config.values import Conflict, Count, Positive, value_at
from distrl.networks.optimizer import Optimizer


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


def item_loss(error: Tensor, kind: str) -> Tensor:
    """Loss per item, shape [B]."""
    slope = loss_slope(error, kind)
    return slope * (error - slope / 2)


def loss_slope(error: Tensor, kind: str) -> Tensor:
    """The derivative of `item_loss`. Giving it to autograd spares it the loss's own graph."""
    return error.clamp(-1, 1) if kind == "huber" else error


class TemporalTrainer(Generic[N]):
    """`error(online, target, batch)` gives the TD errors [B], and the values to log."""

    def __init__(
        self,
        model: NeuralModel[N],
        error: Callable[[N, N, Batch], tuple[Tensor, Tensor]],
        settings: TemporalSettings,
        learner: LearnerSettings,
    ) -> None:
        self.model, self.target = model, model.twin()
        self._error, self._settings, self._lr = error, settings, learner.lr
        self.optimizer = Optimizer(model.flat, learner)
        self._updates = 0
        self._latest: tuple[Tensor, Tensor, Tensor] | None = None

    def update(self, batch: Batch, env_steps: int) -> Tensor:
        if self._updates == 0:
            # The normalisation has just seen its first data.
            self.target.flat.values.copy_(self.model.flat.values)
        output, value = self._error(self.model.network, self.target.network, batch)
        error = output.detach()
        slope = (loss_slope(error, self._settings.loss) * batch.weight).div_(len(error))
        self.optimizer.step(output, slope, value_at(self._lr, env_steps))
        self._updates += 1
        if self._updates % (self._settings.target_every_updates or 1) == 0:
            self.target.flat.values.lerp_(self.model.flat.values, self._settings.tau or 1.0)
        self._latest = (error, batch.weight, value)
        return error

    @torch.no_grad()
    def metrics(self) -> dict[str, float]:
        if self._latest is None:
            return {}
        error, weight, value = self._latest
        return {
            "loss": float((weight * item_loss(error, self._settings.loss)).mean()),
            "value": float(value.mean()),
            "gradient_norm": float(self.optimizer.gradient_norm),
        }

    def state_dict(self) -> State:
        return {
            "updates": self._updates,
            "target": self.target.state_dict(),
            "optimizer": self.optimizer.state_dict(),
        }

    def load_state_dict(self, state: State) -> None:
        self._updates = state["updates"]
        self.target.load_state_dict(state["target"])
        self.optimizer.load_state_dict(state["optimizer"])
