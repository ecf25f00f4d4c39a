"""Adam and RMSprop with gradient clipping, on one flat buffer, so that a step is one operation.

`torch.optim` would take seconds to import and more time per step than a small network does.
Nothing here reads a value back from the device.
"""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from distrl.config.settings import LearnerSettings
from distrl.config.values import Linear, value_at
from distrl.networks.tape.recorder import beyond_torch

ALIGNMENT = 16
"""Each tensor starts on a cache line."""
MEAN_DECAY = 0.9
"""Adam's β₁."""
NEGLIGIBLE = 1e-30
"""A moment below this counts as zero. That of a unit which never fires would decay into the
subnormal numbers, on which a CPU is many times slower."""


class Optimizer:
    """It moves the parameters into its own buffer, `values`."""

    def __init__(
        self,
        parameters: Iterable[Tensor],
        settings: LearnerSettings,
        lr: float | Linear | None = None,
    ) -> None:
        self._settings, self._adam = settings, settings.optimizer == "adam"
        given = list(parameters)
        if not all(isinstance(one, Tensor) for one in given):
            raise ValueError("this optimizer takes no groups. Make one for each group")
        self.parameters = [one for one in dict.fromkeys(given) if one.requires_grad]
        if {one.dtype for one in self.parameters} != {torch.float32}:
            raise ValueError("this optimizer needs float32 parameters to train")
        self.schedule = settings.lr if lr is None else lr
        self.lr: Tensor | float = value_at(self.schedule, 0)
        """The trainer keeps it on its schedule. A graph would freeze a float that changes."""
        usual_decay = 0.999 if self._adam else 0.99
        self.square_decay = (
            usual_decay if settings.square_decay == "auto" else settings.square_decay
        )
        self.has_gradient = False
        self._compiled_adam: Callable[[], None] | None = None
        self._allocate()

    def follow_parameters(self) -> None:
        """Starts afresh on the device that they have been moved to, if they have."""
        if self.parameters[0].device != self.values.device:
            self._allocate()

    def minimize(self, loss: Tensor) -> None:
        """One step down a scalar loss. Only this optimiser's parameters get a gradient."""
        self.backward(loss)
        self.step()

    def backward(self, loss: Tensor) -> None:
        """Adds to the gradient that the next `step` descends."""
        found = torch.autograd.grad(loss, self.parameters, allow_unused=True)
        if all(one is None for one in found):
            raise ValueError("the loss does not depend on any parameter of this optimizer")
        pairs = zip(found, self.parameters, strict=True)
        gradients = [torch.zeros_like(like) if one is None else one for one, like in pairs]
        write = torch._foreach_add_ if self.has_gradient else torch._foreach_copy_
        write(list(self.gradients.values()), gradients)
        self.has_gradient = True

    def step(self) -> None:
        if not self.has_gradient:
            raise ValueError("call this optimizer's backward(loss) first, and not loss.backward()")
        # Autograd then refuses a loss from before the step.
        torch.autograd.graph.increment_version(self.parameters)
        self.has_gradient = False
        if self._compiled_adam is not None:
            beyond_torch(self._compiled_adam)
            return
        torch.linalg.vector_norm(self.gradient, out=self.gradient_norm)
        limit = self._settings.max_grad_norm
        excess = (self.gradient_norm / limit).clamp_(min=1.0) if limit else None
        self._steps += 1
        (self._adam_step if self._adam else self._rmsprop_step)(excess)

    def holds_parameters(self) -> bool:
        """False once something else has moved one, so that a step would miss it."""
        return all(
            one.untyped_storage() is self.values.untyped_storage() for one in self.parameters
        )

    def root(self, mean_square: Tensor) -> Tensor:
        """What RMSprop divides a gradient by."""
        if self._settings.epsilon_inside_root:
            return (mean_square + self._settings.optimizer_epsilon).sqrt_()
        return mean_square.sqrt().add_(self._settings.optimizer_epsilon)

    def compile(self) -> None:
        """For Adam on a CPU, makes the whole of `step` one call, which no CUDA graph can hold."""
        if not (self._adam and self.values.is_cpu):
            return
        from distrl.networks.tape.kernels import adam

        settings, steps, norm = self._settings, self._steps.numpy(), self.gradient_norm.numpy()
        values, gradient = self.values.numpy(), self.gradient.numpy()
        mean_square, mean = (one.numpy() for one in self._moments)
        limit, epsilon = settings.max_grad_norm or math.inf, settings.optimizer_epsilon
        constants = MEAN_DECAY, float(self.square_decay), epsilon, limit, NEGLIGIBLE

        def step() -> None:
            steps[()] = count = float(steps) + 1
            norm[()] = adam(values, gradient, mean, mean_square, count, float(self.lr), *constants)

        self._compiled_adam = step

    def _allocate(self) -> None:
        size = sum(map(_aligned, self.parameters))
        buffers = [self.parameters[0].new_zeros(size) for _ in range(3 + self._adam)]
        self.values, self.gradient, *self._moments = buffers
        self._steps, self.gradient_norm = self.values.new_zeros(()), self.values.new_zeros(())
        """The norm is of the latest step, before clipping."""
        for parameter, view in self._views(self.values).items():
            parameter.data = view.copy_(parameter.detach())
        self.gradients = self._views(self.gradient)
        self.state = {parameter: {"steps": self._steps} for parameter in self.parameters}
        for slot, moment in zip(("mean_square", "mean"), self._moments, strict=False):
            for parameter, view in self._views(moment).items():
                self.state[parameter][slot] = view

    def _views(self, buffer: Tensor) -> dict[Tensor, Tensor]:
        """Each parameter's part of a buffer, in its own memory order."""
        pieces = buffer.split(list(map(_aligned, self.parameters)))
        return {
            one: piece.as_strided(one.shape, torch.empty_like(one).stride())
            for one, piece in zip(self.parameters, pieces, strict=True)
        }

    def _adam_step(self, excess: Tensor | None) -> None:
        mean_square, mean = self._moments
        torch._fused_adam_(
            [self.values],
            [self.gradient],
            [mean],
            [mean_square],
            [],
            [self._steps],
            lr=self.lr,
            beta1=MEAN_DECAY,
            beta2=self.square_decay,
            weight_decay=0.0,
            eps=self._settings.optimizer_epsilon,
            amsgrad=False,
            maximize=False,
            grad_scale=excess,
        )

    def _rmsprop_step(self, excess: Tensor | None) -> None:
        gradient = self.gradient if excess is None else self.gradient.div_(excess)
        mean_square, decay = self._moments[0], self.square_decay
        mean_square.mul_(decay).addcmul_(gradient, gradient, value=1 - decay)
        torch.threshold_(mean_square, NEGLIGIBLE, 0.0)
        self.values.addcdiv_(gradient * self.lr, self.root(mean_square), value=-1)


def _aligned(tensor: Tensor) -> int:
    return math.ceil(tensor.numel() / ALIGNMENT) * ALIGNMENT
