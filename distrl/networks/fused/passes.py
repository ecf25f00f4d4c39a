"""A plain network's passes, each a list of calls that are bound to their buffers."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from distrl.arrays import Array
from distrl.networks.encoders import Tensors, Towers
from distrl.networks.fused import kernels
from distrl.networks.fused.readers import reader_for
from distrl.networks.network import Network

Calls = list[Callable[[], object]]
Gradients = dict[Tensor, Tensor]

SMALL_PRODUCT = 2**18
"""Up to this many multiplications NumPy is quicker than torch, and never starts threads."""


class Layer(NamedTuple):
    weight: Tensor
    bias: Tensor
    gain: Tensor | None = None
    shift: Tensor | None = None
    """Those of its LayerNorm, if it has one."""


def is_plain(network: Network) -> bool:
    """Whether it is one chain of layers on the CPU. Nothing may stand beside convolutions."""
    encoder = network.encoder
    is_ours = (
        isinstance(encoder.body, Towers)
        and encoder.body.is_chain
        and isinstance(network.head, nn.Linear)
    )
    is_chain = not network.d2rl and (len(encoder.parts) == 1 or not encoder.convolutions())
    return is_ours and is_chain and next(network.parameters()).is_cpu


class FusedNetwork:
    """Shares the memory of a network for which `is_plain` holds, and takes one size of batch.

    Call `refresh` when the weights have changed, then `forward`, and `backward` after the pass
    that is to be learned from. Between layers all is float32. With `network.bf16`, the operands
    and the result of every product but the head's are rounded.
    """

    def __init__(
        self, network: Network, batch_size: int, gradients: Gradients | None = None
    ) -> None:
        """`gradients` says where `backward` puts each parameter's gradient."""
        self._gradients = gradients
        self._refresh: Calls = []
        self._forward: Calls = []
        self._backward: Calls = []
        dtype = torch.bfloat16 if network.bf16 else torch.float32
        convolutions = network.encoder.convolutions()
        self._read, features = reader_for(network.encoder, batch_size, dtype)
        gradient = None
        if convolutions:
            features, gradient = self._add_tower(convolutions, features, network.encoder.width)
        head = Layer(*network.head.parameters())
        for linear, norm in zip(network.layers, network.norms, strict=True):
            layer = Layer(*linear.parameters(), *norm.parameters())
            sums, gradient = self._add_product(layer.weight, features, gradient, dtype)
            features = self._add_activation(layer, sums, gradient)
        sums, gradient = self._add_product(head.weight, features, gradient, torch.float32)
        self._outputs: Array = sums.numpy()
        self._gradient: Array = gradient.numpy()
        self._forward.append(partial(np.add, self._outputs, _array(head.bias), self._outputs))
        if gradients is not None:
            ones = np.ones(batch_size, np.float32)
            self._backward.append(
                partial(np.dot, ones, self._gradient, _array(gradients[head.bias]))
            )

    def refresh(self) -> None:
        for call in self._refresh:
            call()

    def forward(self, observation: Tensors) -> Array:
        """The head's outputs, [B, outputs], which hold until the next call."""
        self._read(observation)
        for call in self._forward:
            call()
        return self._outputs

    def backward(self, gradient: Array) -> None:
        """`gradient` is the derivative of the loss by the outputs of the last `forward`."""
        self._gradient[:] = gradient
        for call in self._backward:
            call()

    def _add_tower(
        self, convolutions: list[nn.Conv2d], image: Tensor, width: int
    ) -> tuple[Tensor, Tensor]:
        """Returns the buffers of its features, and of the loss's gradient by them."""
        rounded: dict[Tensor, Tensor] = {
            one: _operand(one, image.dtype, self._refresh)
            for convolution in convolutions
            for one in convolution.parameters()
        }
        tower = _Tower(convolutions, rounded, image, width)
        self._forward.append(tower.forward)
        if self._gradients is not None:
            self._backward.insert(0, partial(tower.backward, self._gradients))
        return tower.features, tower.gradient

    def _add_product(
        self, parameter: Tensor, features: Tensor, below: Tensor | None, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        """Returns the buffers of the sums and their gradient. `below` is that of the features."""
        sums, gradient = torch.zeros(2, len(features), len(parameter))
        weight = _operand(parameter, dtype, self._refresh)
        features = _operand(features, dtype, self._forward)
        self._forward += _product(features, weight.T, sums)
        if self._gradients is not None:
            calls: Calls = []
            rounded = _operand(gradient, dtype, calls)
            calls += _product(rounded.T, features, self._gradients[parameter])
            if below is not None:
                calls += _product(rounded, weight, below)
            self._backward[:0] = calls
        return sums, gradient

    def _add_activation(self, layer: Layer, sums: Tensor, gradient: Tensor) -> Tensor:
        """The bias, the LayerNorm if there is one, and the ReLU. Returns their result's buffer."""
        parameters = [one for one in layer[1:] if one is not None]
        forward: Callable[..., None]
        backward: Callable[..., None]
        if layer.gain is None:
            active, forward, backward = sums, kernels.bias_relu, kernels.bias_relu_back
            buffers, saved = [sums], [gradient, active]
        else:
            active, forward, backward = sums.clone(), kernels.norm_relu, kernels.norm_relu_back
            scales = torch.zeros(len(sums))
            buffers, saved = [sums, active, scales], [gradient, active, sums, scales, layer.gain]
        self._forward.append(partial(forward, *map(_array, buffers + parameters)))
        if self._gradients is not None:
            saved += [self._gradients[one] for one in parameters]
            self._backward.insert(0, partial(backward, *map(_array, saved)))
        return active


class _Tower:
    """Convolutions, each with its ReLU, in the type of `image`."""

    def __init__(
        self,
        convolutions: list[nn.Conv2d],
        operands: dict[Tensor, Tensor],
        image: Tensor,
        width: int,
    ) -> None:
        self._layers = [(one.stride, one.weight, cast(Tensor, one.bias)) for one in convolutions]
        self._operands, self._maps = operands, [image]
        self.features, self.gradient = torch.zeros(2, len(image), width)

    def forward(self) -> None:
        maps, operands = self._maps, self._operands
        del maps[1:]
        for stride, weight, bias in self._layers:
            maps.append(torch.conv2d(maps[-1], operands[weight], operands[bias], stride).relu_())
        self._as_map(self.features).copy_(maps[-1])

    def backward(self, gradients: Gradients) -> None:
        maps, aten = self._maps, torch.ops.aten
        gradient = self._as_map(self.gradient).to(maps[-1].dtype)
        for index, (stride, weight, bias) in reversed(list(enumerate(self._layers))):
            gradient = aten.threshold_backward.grad_input(
                gradient, maps[index + 1], 0, grad_input=gradient
            )
            gradient, by_weight, by_bias = aten.convolution_backward(
                gradient,
                maps[index],
                self._operands[weight],
                bias.shape,
                stride,
                padding=(0, 0),
                dilation=(1, 1),
                transposed=False,
                output_padding=(0, 0),
                groups=1,
                output_mask=(index > 0, True, True),
            )
            gradients[weight].copy_(by_weight)
            gradients[bias].copy_(by_bias)

    def _as_map(self, flat: Tensor) -> Tensor:
        """Features are a map with its channels last."""
        batch, channels, height, width = self._maps[-1].shape
        return flat.view(batch, height, width, channels).permute(0, 3, 1, 2)


def _operand(tensor: Tensor, dtype: torch.dtype, calls: Calls) -> Tensor:
    """The tensor in `dtype`. If that takes a copy, the call that renews it joins `calls`."""
    tensor = tensor.detach()
    if tensor.dtype == dtype:
        return tensor
    copy = tensor.to(dtype)
    calls.append(partial(copy.copy_, tensor))
    return copy


def _product(left: Tensor, right: Tensor, out: Tensor) -> Calls:
    if left.dtype != out.dtype:
        rounded = out.to(left.dtype)
        return [*_product(left, right, rounded), partial(out.copy_, rounded)]
    if left.dtype == torch.float32 and left.shape[1] * out.numel() <= SMALL_PRODUCT:
        first, second, result = map(_array, (left, right, out))
        return [lambda: np.matmul(first, second, result)]
    return [lambda: torch.mm(left, right, out=out)]


def _array(tensor: Tensor) -> Array:
    return tensor.detach().numpy()
