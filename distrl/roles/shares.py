"""How a run's envs are shared among its actors."""

from typing import NamedTuple


class EnvShares(NamedTuple):
    """As evenly as can be. Actors that join later repeat the shares of the first."""

    envs: int
    actors: int

    def of(self, actor: int) -> int:
        return self.envs // self.actors + (actor % self.actors < self.envs % self.actors)

    @property
    def most(self) -> int:
        return self.of(0)

    @property
    def mean(self) -> float:
        return self.envs / self.actors
