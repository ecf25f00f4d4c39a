"""What an exported policy says of itself: where it came from, and what it was trained on."""

import dataclasses
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from distrl.config.entries import is_url
from distrl.envs.spaces.parts import Part
from distrl.policies.policy import Policy
from distrl.storage.filenames import BEST, LAST, SNAPSHOTS
from distrl.version import __version__


def provenance(policy: Policy, place: str) -> dict[str, Any]:
    """What a policy's earlier format did not record is None."""
    header, codec = policy._header, policy._codec.public
    steps = header.get("position", [None])[0]
    ranges, actions = header.get("ranges", {}), codec.actions
    space = {k: getattr(actions, k, ()) for k in ("starts", "sizes", "low", "high")}
    return {
        "run": _run_name(place) or None,
        "agent": Path(header.get("agent", {}).get("name", "")).name or None,
        "env_steps": header.get("evaluation", {}).get("env_steps", steps),
        "version": __version__,
        "trained_by_version": header.get("distrl_version"),
        **({"players": codec.players.names} if codec.players else {}),
        **({"columns": dataclasses.asdict(codec.table)} if codec.table else {}),
        "observation_space": {part.key: _space(part) for part in codec.parts},
        "action_space": {"shape": actions.shape, "dtype": actions.dtype}
        | {name: values for name, values in space.items() if values},
        "observation_ranges": {
            part.key: dict(zip(("min", "max"), _shaped(ranges[part.key], part), strict=True))
            for part in codec.parts
            if part.key in ranges
        },
    }


def _run_name(place: str) -> str:
    """Without the folders above it, and without a URL's login or query."""
    path = Path(urlsplit(place).path) if is_url(place) or not place else Path(place).resolve()
    if path.parent.name == SNAPSHOTS:
        return path.parent.parent.name
    return path.parent.name if path.name in (BEST, LAST) else path.name


def _space(part: Part) -> dict[str, Any]:
    values = {"starts": part.starts, "sizes": part.sizes} if part.kind == "category" else {}
    return {"shape": part.env_shape, "dtype": part.env_dtype} | values


def _shaped(bounds: list[list[float]], part: Part) -> Any:
    return np.reshape(bounds, (2, *part.env_shape)).tolist()
