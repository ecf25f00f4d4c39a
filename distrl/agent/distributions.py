"""Reading what a policy's `distribution` gives, and drawing actions from that."""

from typing import Any

import numpy as np
import torch
from torch import distributions

from distrl.agent.checks import call, described, mistake
from distrl.arrays import Array
from distrl.envs.spaces.actions import Actions
from distrl.networks.encoders import Tensors
from distrl.networks.graphs import unvalidated_distributions
from distrl.networks.heads import Categorical, Factored, Gaussian


def parameters(policy: Any, observation: Tensors, state: Tensors | None = None) -> Tensors:
    """`probabilities`, laid out as a mask is, and the `mean` and `std` of continuous elements."""
    with unvalidated_distributions():
        given = call(policy.distribution, observation, *([state] if state else []))
    found: dict[str, list[torch.Tensor]] = {}
    for part in given.parts if isinstance(given, Factored) else [given]:
        match part.base_dist if isinstance(part, distributions.Independent) else part:
            case Categorical(log_probs):
                own = {"probabilities": log_probs.exp()}
            case Gaussian(mean, log_std):
                own = {"mean": mean, "std": log_std.exp().expand_as(mean)}
            case distributions.Categorical() as torchs:
                own = {"probabilities": torchs.probs}
            case distributions.Normal() as torchs:
                own = {"mean": torchs.loc, "std": torchs.scale}
            case _:
                remedy = "Return what an action_head gives, or torch's Categorical or Normal."
                raise mistake(policy.distribution, f"returned {described(given)}", remedy)
        for name, values in own.items():
            found.setdefault(name, []).append(values.flatten(1).float())
    return {name: torch.cat(parts, dim=1) for name, parts in found.items()}


def drawn(found: dict[str, Array], actions: Actions, rngs: list[np.random.Generator]) -> Array:
    """An action for each row of the `parameters`, from that row's generator."""
    columns: list[Array] = []
    if actions.kind != "continuous" and actions.sizes:
        sizes = (actions.size,) if actions.kind == "discrete" else actions.sizes
        lots = np.array([rng.random(len(sizes)) for rng in rngs])
        for element, chances in enumerate(
            np.split(found["probabilities"], np.cumsum(sizes[:-1], dtype=int), 1)
        ):
            totals = chances.cumsum(1, dtype=float)
            columns.append((totals > (lots[:, element] * totals[:, -1])[:, None]).argmax(1))
    if actions.kind == "discrete":
        return columns[0]
    if "mean" in found:
        noise = np.array([rng.standard_normal(found["mean"].shape[1]) for rng in rngs])
        columns.append(found["mean"] + found["std"] * noise)
    return np.column_stack(columns).astype(np.float32)
