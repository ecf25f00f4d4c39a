"""What a shard makes of its steps: the items that it draws. By default, n-step transitions."""

from dataclasses import dataclass

import numpy as np

from distrl.arrays import BATCHED, Array
from distrl.replay.chunk import Chunk, ReturnRule
from distrl.replay.storage import Storage


@dataclass(frozen=True)
class Items:
    """It is made in the driver and copied to each shard, whose process has no torch."""

    rule: ReturnRule
    slot = np.dtype([("row", "i8"), ("reward", "f4"), ("discount", "f4"), ("length", "u2")])
    """What a shard keeps for each step. `row` is where the step lies."""

    def index(self, chunk: Chunk, storage: Storage) -> tuple[dict[str, Array], Array | bool]:
        """The slots of a new chunk's owned steps, and which of them may be drawn."""
        return self.rule.windows(chunk)._asdict(), True

    def read(self, slots: Array, storage: Storage) -> tuple[Array, dict[str, Array]]:
        """The rows of their observations and of any next ones, [1 or 2, items, ...]; and their
        other fields."""
        row = slots["row"]
        fields = {
            "action": storage.take("steps", "action", row),
            "reward": slots["reward"].copy(),
            "discount": slots["discount"].copy(),
        }
        for name in storage.names("columns"):
            if name.startswith(BATCHED):
                fields[name] = storage.take("columns", name, row)
        return np.array([row, row + slots["length"]]), fields
