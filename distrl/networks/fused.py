"""A plain network's passes on a CPU, written out by hand.

In a small network, torch spends two thirds of an update outside the matrix products, on autograd
and on many small operations. Here a layer is its product and one compiled pass for the bias,
LayerNorm and ReLU, into buffers that are made once; and likewise on the way back.
"""

import numba
import numpy as np
import torch
from torch import Tensor

from distrl.arrays import Array
from distrl.networks.encoders import Tensors
from distrl.networks.network import Layer, Network

LAYER_NORM_EPSILON = 1e-5
# Sums may be reordered, so that they vectorise. NaN still spreads, so that it is noticed.
_kernel = numba.njit(cache=True, nogil=True, fastmath={"reassoc", "contract"}, error_model="numpy")


class FusedNetwork:
    """Shares the memory of a network for which `is_plain` holds, and takes one size of batch."""

    def __init__(
        self, network: Network, batch_size: int, gradients: dict[Tensor, Tensor] | None = None
    ) -> None:
        """`gradients` says where `backward` puts each parameter's gradient."""
        self._encoder = network.encoder
        *hidden, head = network.plain_layers()
        self._hidden = [_Hidden(layer, batch_size, gradients) for layer in hidden]
        self._head = _Linear(head, batch_size, gradients)
        self._head_bias = head.bias.detach().numpy()

    def forward(self, observation: Tensors) -> Array:
        """The head's outputs, [B, outputs], which hold until the next call."""
        features = self._encoder.forward(observation)
        for layer in self._hidden:
            features = layer.forward(features)
        self._head.multiply(features)
        self._head.sums += self._head_bias
        return self._head.sums

    def backward(self, slope: Array) -> None:
        """`slope` is the derivative of the loss by the outputs of the last `forward`."""
        above = self._head
        above.slope[:] = slope
        slope.sum(axis=0, out=above.vector_gradients[0])
        for layer in reversed(self._hidden):
            above.multiply_back(layer.slope_tensor)
            layer.backward()
            above = layer
        above.multiply_back(None)


class _Linear:
    def __init__(
        self, layer: Layer, batch_size: int, gradients: dict[Tensor, Tensor] | None
    ) -> None:
        self._weight = layer.weight.detach()
        self._transposed = self._weight.T
        self.sums_tensor, self.slope_tensor = torch.empty(2, batch_size, len(layer.bias))
        self.sums: Array = self.sums_tensor.numpy()
        self.slope: Array = self.slope_tensor.numpy()
        self._slope_transposed = self.slope_tensor.T
        if gradients is not None:
            self._weight_gradient = gradients[layer.weight]
            self.vector_gradients = [gradients[one].numpy() for one in layer[1:] if one is not None]

    def multiply(self, features: Tensor) -> None:
        self._features = features
        torch.mm(features, self._transposed, out=self.sums_tensor)

    def multiply_back(self, input_slope: Tensor | None) -> None:
        if self._weight.shape[1] >= 16:
            torch.mm(self._slope_transposed, self._features, out=self._weight_gradient)
        else:  # BLAS is several times slower when its result has only a few columns.
            self._weight_gradient.copy_(torch.mm(self._features.T, self.slope_tensor).T)
        if input_slope is not None:
            torch.mm(self.slope_tensor, self._weight, out=input_slope)


class _Hidden(_Linear):
    def __init__(
        self, layer: Layer, batch_size: int, gradients: dict[Tensor, Tensor] | None
    ) -> None:
        super().__init__(layer, batch_size, gradients)
        self._vectors = [one.detach().numpy() for one in layer[1:] if one is not None]
        self._has_norm = layer.gain is not None
        self._output = torch.empty_like(self.sums_tensor) if self._has_norm else self.sums_tensor
        self._active, self._scales = self._output.numpy(), np.empty(batch_size, np.float32)

    def forward(self, features: Tensor) -> Tensor:
        self.multiply(features)
        if self._has_norm:
            _norm_relu(self.sums, self._active, self._scales, *self._vectors)
        else:
            _bias_relu(self.sums, *self._vectors)
        return self._output

    def backward(self) -> None:
        if self._has_norm:
            saved = (self.sums, self._scales, self._vectors[1])
            _norm_relu_back(self.slope, self._active, *saved, *self.vector_gradients)
        else:
            _bias_relu_back(self.slope, self._active, *self.vector_gradients)


@_kernel
def _bias_relu(sums: Array, bias: Array) -> None:
    for row in sums:
        for j in range(len(row)):
            total = row[j] + bias[j]
            row[j] = np.float32(0) if total < 0 else total


@_kernel
def _bias_relu_back(slope: Array, active: Array, bias_slope: Array) -> None:
    """Turns the slope of the layer's output into that of its sums, in place."""
    bias_slope[:] = 0
    for i in range(len(slope)):
        row, on = slope[i], active[i]
        for j in range(len(row)):
            passed = row[j] * np.float32(on[j] > 0)
            row[j] = passed
            bias_slope[j] += passed


@_kernel
def _norm_relu(
    sums: Array, active: Array, scales: Array, bias: Array, gain: Array, shift: Array
) -> None:
    """Normalises `sums` in place, and fills `active` and each row's 1 / deviation."""
    share = np.float32(1 / sums.shape[1])
    for i in range(len(sums)):
        row, out = sums[i], active[i]
        total = squares = np.float32(0)
        for j in range(len(row)):
            row[j] += bias[j]
            total += row[j]
        mean = total * share
        for j in range(len(row)):
            squares += (row[j] - mean) * (row[j] - mean)
        scale = scales[i] = np.float32(1) / np.sqrt(
            squares * share + np.float32(LAYER_NORM_EPSILON)
        )
        for j in range(len(row)):
            row[j] = (row[j] - mean) * scale
        for j in range(len(row)):
            value = row[j] * gain[j] + shift[j]
            out[j] = np.float32(0) if value < 0 else value


@_kernel
def _norm_relu_back(
    slope: Array,
    active: Array,
    normalised: Array,
    scales: Array,
    gain: Array,
    bias_slope: Array,
    gain_slope: Array,
    shift_slope: Array,
) -> None:
    """As `_bias_relu_back`."""
    width = slope.shape[1]
    share = np.float32(1 / width)
    bias_slope[:], gain_slope[:], shift_slope[:] = 0, 0, 0
    for i in range(len(slope)):
        row, on, normal = slope[i], active[i], normalised[i]
        for j in range(width):
            row[j] *= np.float32(on[j] > 0)
        for j in range(width):
            shift_slope[j] += row[j]
            gain_slope[j] += row[j] * normal[j]
        total = along = np.float32(0)
        for j in range(width):
            total += row[j] * gain[j]
            along += row[j] * gain[j] * normal[j]
        mean, along, scale = total * share, along * share, scales[i]
        for j in range(width):
            row[j] = (row[j] * gain[j] - mean - normal[j] * along) * scale
        for j in range(width):
            bias_slope[j] += row[j]
