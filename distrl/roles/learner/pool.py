"""The learner's side of self-play: it keeps past policies, and publishes each once."""

from distrl.agent.model import Model
from distrl.arrays import Array, Changes, State
from distrl.config.players import PlayerSettings
from distrl.roles.weights import PAST


class PastPolicies:
    """With no `settings`, it stays empty."""

    def __init__(self, settings: PlayerSettings | None, state: State) -> None:
        self._settings, self._changes = settings, Changes()
        self._kept: dict[int, dict[str, Array]] = {}
        for steps in sorted(map(int, state)) if settings else ():
            self._keep(steps, state[str(steps)])

    def follow(self, steps: int, model: Model) -> None:
        if self._settings is not None:
            period = self._settings.pool_every_steps
            if steps // period > max(self._kept, default=-period) // period:
                self._keep(steps, model.state_dict())

    def take_changes(self) -> Changes:
        changes, self._changes = self._changes, {}
        return changes

    def state_dict(self) -> State:
        return {str(steps): arrays for steps, arrays in self._kept.items()}

    def _keep(self, steps: int, arrays: dict[str, Array]) -> None:
        assert self._settings is not None
        self._kept[steps] = self._changes[f"{PAST}{steps}"] = arrays
        if len(self._kept) > self._settings.pool_size:
            del self._kept[oldest := min(self._kept)]
            self._changes[f"{PAST}{oldest}"] = None
