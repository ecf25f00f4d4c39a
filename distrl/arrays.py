"""Names for the data that every layer passes around."""

from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

Observation: TypeAlias = dict[str, Array]
"""A flat dict of arrays that share their leading axes."""

State: TypeAlias = dict[str, Any]
"""What `state_dict` returns: arrays and JSON values, in nested dicts and lists."""

MASK = "action_mask"
"""The key under which an observation carries its action mask, if the env has one."""
