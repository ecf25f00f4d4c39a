"""Putting a batch of observations into the buffer that a network's first layer reads."""

from collections.abc import Callable

import torch
from torch import Tensor

from distrl.networks.encoders import Encoder, Tensors
from distrl.networks.fused import kernels
from distrl.networks.inputs import CLIP, Image, Input, NormalizedVector

Read = Callable[[Tensors], object]

MOST_CHANNELS = 64
"""`interleave` is compiled for each count of channels, with the loop over them written out."""


def reader_for(encoder: Encoder, batch_size: int, dtype: torch.dtype) -> tuple[Read, Tensor]:
    """The buffer is an image in `dtype` if convolutions follow, and else float32 features."""
    first = encoder.parts[0]
    if encoder.convolutions():
        shape, order = (batch_size, *first.shape), torch.channels_last
        image = torch.empty(shape, dtype=dtype, memory_format=order).zero_()
        if type(first) is Image and first.part.dtype == "uint8" and first.shape[0] <= MOST_CHANNELS:
            return _picture_reader(first, image), image
        return lambda observation: image.copy_(first.forward(observation[first.key])), image
    features = torch.zeros(batch_size, encoder.width)
    if isinstance(first, NormalizedVector) and len(encoder.parts) == 1:
        moments = first.norm.mean.numpy(), first.norm.deviation.numpy()
        return _bound(
            kernels.standardize, first, features.shape, *moments, CLIP, features.numpy()
        ), features
    return lambda observation: features.copy_(encoder.forward(observation)), features


def _picture_reader(picture: Image, image: Tensor) -> Read:
    bits = torch.uint16 if image.dtype == torch.bfloat16 else torch.uint32
    cells = image.permute(0, 2, 3, 1).flatten(1).view(bits).numpy()
    channels, shape = (0,) * image.shape[1], (*image.shape[:2], -1)
    return _bound(kernels.interleave, picture, shape, channels, float(picture.part.scale), cells)


def _bound(kernel: Callable[..., None], one: Input, shape: tuple[int, ...], *rest: object) -> Read:
    """Calls the kernel with one part of an observation in this shape, and then the rest."""
    key = one.key
    return lambda observation: kernel(observation[key].numpy().reshape(shape), *rest)
