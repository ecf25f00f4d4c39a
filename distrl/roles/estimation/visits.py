"""How much of its time a policy would spend where the logs have nothing like it.

The logs may back each of its actions, and yet a series of them may lead out of the logs. Its
episodes are therefore pieced together from the nearest logged steps (Fonteneau et al. 2013).
"""

import numpy as np
import torch
from torch import Tensor

from distrl.arrays import Array
from distrl.roles.estimation.models import Mlp, Steps

EPISODES, MOST_STEPS, MOST_ROWS, MOST_COLUMNS, NEIGHBOURS = 200, 200, 10_000, 48, 5
RAREST = 0.01
"""A step is unlike the logs if it has fewer neighbours than all but this share of their own."""


@torch.no_grad()
def share_unlike_logs(steps: Steps, chosen: Array, rng: np.random.Generator) -> float:
    """Of its discounted steps, beyond what chance gives. `chosen` is its action in each row."""
    rows = rng.permutation(steps.rows)[:MOST_ROWS]
    if len(rows) <= NEIGHBOURS or not len(steps.starts):
        return 1.0
    encoder, actions = Mlp(steps, 0, 1).encoder, steps.as_input(steps.action[rows])
    deviation, projection = actions.std(0).clamp(min=0.05), torch.eye(encoder.width, MOST_COLUMNS)
    if encoder.width > MOST_COLUMNS:
        projection = torch.randn_like(projection) / MOST_COLUMNS**0.5

    def places(some: Array, action: Array) -> Tensor:
        seen = encoder(steps.observation(some)) @ projection
        return torch.cat([seen, steps.as_input(action[some]) / deviation], 1)

    logged = torch.cat([places(one, steps.action) for one in np.array_split(rows, 10)])
    own = torch.cdist(logged[:1000], logged).kthvalue(NEIGHBOURS + 1).values
    reach = float(own.quantile(1 - RAREST)) + 0.05
    now, weight = rng.choice(steps.starts, EPISODES), np.ones(EPISODES)
    unlike = total = 0.0
    for _ in range(MOST_STEPS):
        distance, near = torch.cdist(places(now, chosen), logged).topk(NEIGHBOURS, largest=False)
        unlike, total = unlike + weight @ (distance[:, -1] > reach).numpy(), total + weight.sum()
        taken = rows[near.numpy()[np.arange(EPISODES), rng.integers(NEIGHBOURS, size=EPISODES)]]
        now, weight = taken + 1, weight * steps.discount[taken]
        if weight.mean() < 0.01:
            break
    return max(0.0, float(unlike / total) - 2 * RAREST)
