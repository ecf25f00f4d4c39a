"""An ensemble's passes in float32, on buffers that are made once."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from distrl.arrays import Array
from distrl.networks.ensemble import Ensemble
from distrl.networks.fused import kernels
from distrl.networks.fused.passes import Calls, Gradients


class FusedEnsemble:
    """Shares the ensemble's memory. Fill `inputs`, call `forward`, and then either backward pass.

    Both take the derivative of the loss by the outputs, [members, B, outputs].
    """

    def __init__(self, ensemble: Ensemble, batch_size: int, gradients: Gradients | None = None):
        """`gradients` says where `backward` puts each parameter's gradient."""
        self._forward: Calls = []
        self._backward: Calls = []
        self._to_inputs: Calls = []
        layers = [*ensemble.layers, ensemble.head]
        inputs = torch.zeros(batch_size, layers[0].weight.shape[1])
        features, below = inputs.expand(ensemble.members, -1, -1), None
        for layer in layers:
            weight, bias = layer.weight.detach(), layer.bias.detach().numpy()
            sums, gradient = torch.zeros(2, ensemble.members, batch_size, weight.shape[2])
            self._forward.append(partial(torch.bmm, features, weight, out=sums))
            passed: Calls = []
            if layer is ensemble.head:
                active = sums
                self._forward.append(partial(np.add, sums.numpy(), bias, sums.numpy()))
            else:
                active = self._add_activation(sums, bias, gradient, bool(layer.layer_norm), passed)
            if below is None:
                self._first_weight, self._first_gradient = weight, gradient
            elif weight.shape[2] == 1:  # A product over one column is slow in a BLAS.
                passed.append(partial(kernels.outer, *_arrays(gradient, weight, below)))
            else:
                passed.append(partial(torch.bmm, gradient, weight.mT, out=below))
            self._to_inputs[:0] = passed
            if gradients is not None:
                passed.append(
                    partial(torch.bmm, features.mT, gradient, out=gradients[layer.weight])
                )
                passed.append(partial(kernels.add_rows, *_arrays(gradient, gradients[layer.bias])))
                self._backward[:0] = passed
            features, below = active, gradient
        self.inputs, self._outputs, self._gradient = _arrays(inputs, features, gradient)

    def forward(self) -> Array:
        """[members, B, outputs], which hold until the next call."""
        for call in self._forward:
            call()
        return self._outputs

    def backward(self, gradient: Array) -> None:
        self._gradient[:] = gradient
        for call in self._backward:
            call()

    def input_gradient(self, gradient: Array, first: int) -> Array:
        """[B, inputs − first]: that of the inputs from column `first` on."""
        self._gradient[:] = gradient
        for call in self._to_inputs:
            call()
        return torch.bmm(self._first_gradient, self._first_weight[:, first:].mT).sum(0).numpy()

    def _add_activation(
        self, sums: Tensor, bias: Array, gradient: Tensor, layer_norm: bool, backward: Calls
    ) -> Tensor:
        active = sums.clone() if layer_norm else sums
        sums_, active_, gradient_ = _arrays(sums, active, gradient)
        if layer_norm:
            scales = np.zeros(sums.shape[:2], np.float32)
            self._forward.append(partial(kernels.plain_norm_relu, sums_, active_, scales, bias))
            backward.append(partial(kernels.plain_norm_relu_back, gradient_, sums_, scales))
        else:
            self._forward += [
                partial(kernels.bias_relu, *one) for one in zip(sums_, bias[:, 0], strict=True)
            ]
            backward.append(partial(kernels.relu_back, gradient_.ravel(), sums_.ravel()))
        return active


def _arrays(*tensors: Tensor) -> list[Array]:
    return [one.detach().numpy() for one in tensors]
