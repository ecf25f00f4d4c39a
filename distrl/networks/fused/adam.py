"""Adam, with the clipping of the gradient, in two sweeps over a flat buffer."""

import numpy as np

from distrl.arrays import Array
from distrl.compiled import vectorized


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
