"""Adam and RMSprop with gradient clipping, on a flat buffer.

`torch.optim` would take seconds to import and more time per step than a small network does.
Nothing here reads a value back from the device.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from distrl.arrays import State
from distrl.config.settings import LearnerSettings
from distrl.networks.flat import Flat, views

MEAN_DECAY = 0.9
"""Adam's β₁."""
NEGLIGIBLE = 1e-30
"""A moment below this counts as zero. That of a unit which never fires would decay into the
subnormal numbers, on which a CPU is many times slower."""


class Optimizer:
    def __init__(self, flat: Flat, settings: LearnerSettings) -> None:
        self._flat, self._settings = flat, settings
        self._adam = settings.optimizer == "adam"
        usual_decay = 0.999 if self._adam else 0.99
        self.square_decay = (
            usual_decay if settings.square_decay == "auto" else settings.square_decay
        )
        self.gradient = torch.zeros_like(flat.trained)
        pieces = views(self.gradient, flat.parameters)
        self.gradients: dict[Tensor, Tensor] = dict(zip(flat.parameters, pieces, strict=True))
        """Each parameter's part of `gradient`."""
        self._state = {
            "steps": flat.values.new_zeros(()),
            "mean": torch.zeros_like(flat.trained if self._adam else flat.trained[:0]),
            "mean_square": torch.zeros_like(flat.trained),
        }
        self.gradient_norm = flat.values.new_zeros(())
        """Of the latest step, before clipping."""
        is_compiled = self._adam and flat.values.is_cpu and settings.cuda_graph is not True
        self._compiled_adam = self._bind_adam() if is_compiled else None

    def backward(self, loss: Tensor, add: bool = False) -> None:
        """Sets `gradient` by autograd, or adds to it."""
        gradients = torch.autograd.grad(loss, self._flat.parameters, materialize_grads=True)
        (torch._foreach_add_ if add else torch._foreach_copy_)(
            list(self.gradients.values()), gradients
        )

    def step(self, lr: float | Tensor) -> None:
        """Descends `gradient`. A graph would freeze a float, so it needs the rate as a tensor."""
        if self._compiled_adam is not None:
            self._compiled_adam(float(lr))
            return
        torch.linalg.vector_norm(self.gradient, out=self.gradient_norm)
        limit = self._settings.max_grad_norm
        excess = (self.gradient_norm / limit).clamp_(min=1.0) if limit else None
        self._state["steps"] += 1
        if self._adam:
            self._adam_step(lr, excess)
        else:
            self._rmsprop_step(lr, excess)

    def root(self, mean_square: Tensor) -> Tensor:
        """What RMSprop divides a gradient by."""
        if self._settings.epsilon_inside_root:
            return (mean_square + self._settings.optimizer_epsilon).sqrt_()
        return mean_square.sqrt().add_(self._settings.optimizer_epsilon)

    def state_dict(self) -> State:
        return {name: tensor.cpu().numpy().copy() for name, tensor in self._state.items()}

    def load_state_dict(self, state: State) -> None:
        for name, tensor in self._state.items():
            tensor.copy_(torch.tensor(state[name]))

    def _bind_adam(self) -> Callable[[float], None]:
        """The whole of `step` in one call."""
        from distrl.networks.fused.adam import adam

        state, settings = self._state, self._settings
        values, gradient = self._flat.trained.numpy(), self.gradient.numpy()
        moments = state["mean"].numpy(), state["mean_square"].numpy()
        steps, norm = state["steps"].numpy(), self.gradient_norm.numpy()
        limit, epsilon = settings.max_grad_norm or math.inf, settings.optimizer_epsilon
        constants = MEAN_DECAY, float(self.square_decay), epsilon, limit, NEGLIGIBLE

        def step(lr: float) -> None:
            steps[()] = count = float(steps) + 1
            norm[()] = adam(values, gradient, *moments, count, lr, *constants)

        return step

    def _adam_step(self, lr: float | Tensor, excess: Tensor | None) -> None:
        torch._fused_adam_(
            [self._flat.trained],
            [self.gradient],
            [self._state["mean"]],
            [self._state["mean_square"]],
            [],
            [self._state["steps"]],
            lr=lr,
            beta1=MEAN_DECAY,
            beta2=self.square_decay,
            weight_decay=0.0,
            eps=self._settings.optimizer_epsilon,
            amsgrad=False,
            maximize=False,
            grad_scale=excess,
        )

    def _rmsprop_step(self, lr: float | Tensor, excess: Tensor | None) -> None:
        gradient = self.gradient if excess is None else self.gradient.div_(excess)
        mean_square = self._state["mean_square"]
        decay = self.square_decay
        mean_square.mul_(decay).addcmul_(gradient, gradient, value=1 - decay)
        torch.threshold_(mean_square, NEGLIGIBLE, 0.0)
        self._flat.trained.addcdiv_(gradient * lr, self.root(mean_square), value=-1)
