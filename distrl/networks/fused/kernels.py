"""A layer's work beside its product: one sweep for what would be several calls to torch."""

import numpy as np

from distrl.arrays import Array
from distrl.compiled import vectorized

LAYER_NORM_EPSILON = 1e-5


@vectorized
def standardize(values: Array, mean: Array, deviation: Array, clip: float) -> None:
    bound = np.float32(clip)
    for i in range(len(values)):
        for j in range(len(mean)):
            value = (values[i, j] - mean[j]) / deviation[j]
            values[i, j] = bound if value > bound else -bound if value < -bound else value


@vectorized
def interleave(planes: Array, channels: tuple[int, ...], scale: float, out: Array) -> None:
    """Scales bytes [B, channels, pixels] into the bits of floats [B, pixels × channels].

    `out` holds unsigned integers, since NumPy has no bf16: that is the upper half of a float32.
    A tuple's length is known to the compiler, which can then shuffle whole vectors.
    """
    dropped, factor = np.uint32(32 - 8 * out.itemsize), np.float32(scale)
    half = np.uint32((1 << dropped) >> 1)
    for i in range(len(planes)):
        image, cells = planes[i], out[i]
        for pixel in range(image.shape[1]):
            for channel in range(len(channels)):
                bits = np.float32(np.float32(image[channel, pixel]) * factor).view(np.uint32)
                cells[pixel * len(channels) + channel] = np.uint32(bits + half) >> dropped


@vectorized
def bias_relu(sums: Array, bias: Array) -> None:
    for row in sums:
        for j in range(len(row)):
            total = row[j] + bias[j]
            row[j] = np.float32(0) if total < 0 else total


@vectorized
def bias_relu_back(gradient: Array, active: Array, bias_gradient: Array) -> None:
    """Turns the gradient of the layer's output into that of its sums, in place."""
    bias_gradient[:] = 0
    for i in range(len(gradient)):
        row, on = gradient[i], active[i]
        for j in range(len(row)):
            passed = row[j] * np.float32(on[j] > 0)
            row[j] = passed
            bias_gradient[j] += passed


@vectorized
def norm_relu(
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


@vectorized
def norm_relu_back(
    gradient: Array,
    active: Array,
    normalised: Array,
    scales: Array,
    gain: Array,
    bias_gradient: Array,
    gain_gradient: Array,
    shift_gradient: Array,
) -> None:
    """As `bias_relu_back`."""
    width = gradient.shape[1]
    share = np.float32(1 / width)
    bias_gradient[:], gain_gradient[:], shift_gradient[:] = 0, 0, 0
    for i in range(len(gradient)):
        row, on, normal = gradient[i], active[i], normalised[i]
        for j in range(width):
            row[j] *= np.float32(on[j] > 0)
        for j in range(width):
            shift_gradient[j] += row[j]
            gain_gradient[j] += row[j] * normal[j]
        total = along = np.float32(0)
        for j in range(width):
            total += row[j] * gain[j]
            along += row[j] * gain[j] * normal[j]
        mean, along, scale = total * share, along * share, scales[i]
        for j in range(width):
            row[j] = (row[j] * gain[j] - mean - normal[j] * along) * scale
        for j in range(width):
            bias_gradient[j] += row[j]


@vectorized
def plain_norm_relu(sums: Array, active: Array, scales: Array, bias: Array) -> None:
    """As `norm_relu`, for an ensemble's [members, B, width], and with no gain or shift."""
    share = np.float32(1 / sums.shape[2])
    for member in range(len(sums)):
        added = bias[member, 0]
        for i in range(sums.shape[1]):
            row, out = sums[member, i], active[member, i]
            total = squares = np.float32(0)
            for j in range(len(row)):
                row[j] += added[j]
                total += row[j]
            mean = total * share
            for j in range(len(row)):
                squares += (row[j] - mean) * (row[j] - mean)
            scale = np.float32(1) / np.sqrt(squares * share + np.float32(LAYER_NORM_EPSILON))
            scales[member, i] = scale
            for j in range(len(row)):
                value = row[j] = (row[j] - mean) * scale
                out[j] = np.float32(0) if value < 0 else value


@vectorized
def plain_norm_relu_back(gradient: Array, normalised: Array, scales: Array) -> None:
    share = np.float32(1 / gradient.shape[2])
    for member in range(len(gradient)):
        for i in range(gradient.shape[1]):
            row, normal = gradient[member, i], normalised[member, i]
            total = along = np.float32(0)
            for j in range(len(row)):
                passed = row[j] = row[j] * np.float32(normal[j] > 0)
                total += passed
                along += passed * normal[j]
            mean, along, scale = total * share, along * share, scales[member, i]
            for j in range(len(row)):
                row[j] = (row[j] - mean - normal[j] * along) * scale


@vectorized
def relu_back(gradient: Array, active: Array) -> None:
    for i in range(len(gradient)):
        gradient[i] *= np.float32(active[i] > 0)


@vectorized
def outer(left: Array, right: Array, out: Array) -> None:
    """Of each member's [B, 1] and [width, 1]."""
    for member in range(len(out)):
        column = right[member].ravel()
        for i in range(out.shape[1]):
            row, factor = out[member, i], left[member, i, 0]
            for j in range(len(row)):
                row[j] = factor * column[j]


@vectorized
def add_rows(rows: Array, out: Array) -> None:
    """From [members, B, width] to [members, 1, width]."""
    for member in range(len(rows)):
        total = out[member, 0]
        total[:] = 0
        for i in range(rows.shape[1]):
            row = rows[member, i]
            for j in range(len(row)):
                total[j] += row[j]
