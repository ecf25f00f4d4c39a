"""Compiled loops, each one sweep in place of several calls. Importing numba takes a second."""

import numpy as np

from distrl.arrays import Array
from distrl.compiled import vectorized


@vectorized
def add_bias(sums: Array, bias: Array) -> None:
    """[members, B, width] and [members, width]."""
    for member in range(len(sums)):
        added = bias[member]
        for i in range(sums.shape[1]):
            row = sums[member, i]
            for j in range(len(row)):
                row[j] += added[j]


@vectorized
def relu(out: Array, values: Array, zero: np.float32) -> None:
    """With a constant for `zero`, the compiler would use masked stores, which are slow."""
    # It vectorises a loop over two arrays only for those that lie apart.
    if out.ctypes.data == values.ctypes.data:
        for i in range(len(out)):
            out[i] = np.maximum(out[i], zero)
    else:
        for i in range(len(out)):
            out[i] = np.maximum(values[i], zero)


@vectorized
def relu_back(out: Array, gradient: Array, active: Array) -> None:
    for i in range(len(out)):
        passed = gradient[i]
        out[i] = np.float32(0) if active[i] <= 0 else passed


@vectorized
def layer_norm(
    out: Array, means: Array, scales: Array, values: Array, gain: Array, shift: Array, floor: float
) -> None:
    """`scales` gets each row's 1 / deviation."""
    share = np.float32(1 / values.shape[1])
    for i in range(len(values)):
        row, result = values[i], out[i]
        total = squares = np.float32(0)
        for j in range(len(row)):
            total += row[j]
        mean = means[i] = total * share
        for j in range(len(row)):
            squares += (row[j] - mean) * (row[j] - mean)
        scale = scales[i] = np.float32(1) / np.sqrt(squares * share + np.float32(floor))
        for j in range(len(row)):
            result[j] = (row[j] - mean) * scale * gain[j] + shift[j]


@vectorized
def layer_norm_back(
    out: Array,
    gradient: Array,
    values: Array,
    means: Array,
    scales: Array,
    by_gain: Array,
    by_shift: Array,
    gain: Array,
) -> None:
    share = np.float32(1 / values.shape[1])
    by_gain[:], by_shift[:] = 0, 0
    for i in range(len(values)):
        row, passed, result, mean, scale = values[i], gradient[i], out[i], means[i], scales[i]
        total = along = np.float32(0)
        for j in range(len(row)):
            total += passed[j] * gain[j]
            along += passed[j] * gain[j] * (row[j] - mean)
        for j in range(len(row)):
            by_shift[j] += passed[j]
            by_gain[j] += passed[j] * (row[j] - mean) * scale
        total, along = total * share, along * share * scale * scale
        for j in range(len(row)):
            result[j] = (passed[j] * gain[j] - total - (row[j] - mean) * along) * scale


@vectorized
def adam(
    values: Array,
    gradient: Array,
    mean: Array,
    mean_square: Array,
    steps: float,
    lr: float,
    decay: float,
    square_decay: float,
    epsilon: float,
    max_norm: float,
    smallest: float,
) -> float:
    """One step on the clipped gradient. Returns its norm before clipping.

    Moments below `smallest` become zero.
    """
    squares = np.float32(0)
    for i in range(len(gradient)):
        squares += gradient[i] * gradient[i]
    norm = np.sqrt(squares)
    scale = np.float32(max_norm / norm if norm > max_norm else 1.0)
    keep, keep_square = np.float32(decay), np.float32(square_decay)
    take, take_square = np.float32(1 - decay), np.float32(1 - square_decay)
    # Both corrections for the moments' start at zero are folded into these two.
    correction = np.sqrt(1 - square_decay**steps)
    rate = np.float32(lr * correction / (1 - decay**steps))
    floor = np.float32(epsilon * correction)
    zero, negligible = np.float32(0), np.float32(smallest)
    for i in range(len(values)):
        clipped = gradient[i] * scale
        first = keep * mean[i] + take * clipped
        second = keep_square * mean_square[i] + take_square * clipped * clipped
        mean[i] = zero if abs(first) < negligible else first
        mean_square[i] = zero if second < negligible else second
        values[i] -= rate * first / (np.sqrt(second) + floor)
    return float(norm)
