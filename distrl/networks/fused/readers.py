"""Putting a batch of observations into the buffer that a network's first layer reads."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from distrl.arrays import Array
from distrl.networks.encoders import Encoder, Tensors
from distrl.networks.fused import kernels
from distrl.networks.inputs import CLIP, Image, NormalizedVector, Vector

Read = Callable[[Tensors], object]

MOST_CHANNELS = 64
"""`interleave` is compiled for each count of channels, with the loop over them written out."""


def reader_for(encoder: Encoder, batch_size: int, dtype: torch.dtype) -> tuple[Read, Tensor]:
    """The buffer is an image in `dtype` if convolutions follow, and else float32 features.

    A lone vector or picture takes a short cut. The rest go through their own `forward`.
    """
    first = encoder.parts[0]
    if encoder.convolutions():
        shape, order = (batch_size, *first.shape), torch.channels_last
        image = torch.empty(shape, dtype=dtype, memory_format=order).zero_()
        if type(first) is Image and first.part.dtype == "uint8" and shape[1] <= MOST_CHANNELS:
            return _picture_reader(first, image), image
        return lambda observation: image.copy_(first.forward(observation[first.key])), image
    features = torch.zeros(batch_size, encoder.width)
    if isinstance(first, Vector) and len(encoder.parts) == 1:
        return _vector_reader(first, features.numpy()), features
    return lambda observation: features.copy_(encoder.forward(observation)), features


def _vector_reader(vector: Vector, features: Array) -> Read:
    key, moments = vector.key, None
    if isinstance(vector, NormalizedVector):
        moments = vector.norm.mean.numpy(), vector.norm.deviation.numpy()

    def read(observation: Tensors) -> None:
        np.copyto(features, observation[key].numpy().reshape(features.shape))
        if moments is not None:
            kernels.standardize(features, *moments, CLIP)

    return read


def _picture_reader(picture: Image, image: Tensor) -> Read:
    bits = torch.uint16 if image.dtype == torch.bfloat16 else torch.uint32
    cells = image.permute(0, 2, 3, 1).view(len(image), -1).view(bits).numpy()
    key, scale = picture.key, float(picture.part.scale)
    shape, channels = (*image.shape[:2], -1), (0,) * image.shape[1]

    def read(observation: Tensors) -> None:
        kernels.interleave(observation[key].numpy().reshape(shape), channels, scale, cells)

    return read
