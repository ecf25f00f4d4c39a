"""A run's counters, clock and metrics."""

import time
from collections import Counter

from distrl.arrays import State
from distrl.replay.ranges import Ranges
from distrl.roles.coordinator.scores import Means
from distrl.roles.messages import Metric


class Counters:
    """`seconds` runs from `start`, and goes on from where a restored run left it."""

    def __init__(self, counts_updates: bool = False) -> None:
        self._counts_updates = counts_updates
        self.env_steps = self.episodes = self.updates = 0
        self.busy = dict.fromkeys(("actors", "replay", "learner", "evaluator"), 0.0)
        self.waited = 0.0
        self.means, self.ranges = Means(), Ranges()
        self.policy_lag: float | None = None
        self.warmed_up: tuple[int, float] | None = None
        self.logged_at = 0
        self._logged_names: set[str] | None = None
        """Those with a point at `logged_at`. None at a start, when any may have one."""
        self.env_faults: Counter[str] = Counter()
        self._metrics: list[Metric] = []
        self._earlier_seconds = 0.0
        self._began: float | None = None

    def start(self) -> None:
        self._began = time.monotonic()

    @property
    def progress(self) -> int:
        """The run's clock, which schedules, evaluations, curves and the budget follow.

        It counts env steps or, in a run that has no actors, updates.
        """
        return self.updates if self._counts_updates else self.env_steps

    @property
    def seconds(self) -> float:
        return self._earlier_seconds + (time.monotonic() - self._began if self._began else 0.0)

    def log(self, values: dict[str, float], progress: int) -> None:
        seconds = self.seconds
        self._metrics += [Metric(progress, seconds, *pair) for pair in values.items()]

    def log_means(self) -> None:
        """A curve has one point for a step, so a name's next waits until the run has moved on."""
        if self.progress > self.logged_at:
            self.logged_at, self._logged_names = self.progress, set()
        if self._logged_names is not None:
            means = self.means.take(but=self._logged_names)
            self.policy_lag = means.get("actors/policy_lag", self.policy_lag)
            self.log(means, self.progress)
            self._logged_names |= means.keys()

    def take_news(self) -> tuple[list[Metric], Counter[str]]:
        """The metrics and the envs' faults since the last call."""
        news = self._metrics, self.env_faults
        self._metrics, self.env_faults = [], Counter()
        return news

    def state_dict(self) -> State:
        return {
            "progress": self.progress,
            "env_steps": self.env_steps,
            "episodes": self.episodes,
            "updates": self.updates,
            "seconds": self.seconds,
            "warmed_up": self.warmed_up and list(self.warmed_up),
            "busy": dict(self.busy),
            "ranges": self.ranges.state_dict(),
        }

    def load_state_dict(self, state: State) -> None:
        self.env_steps, self.logged_at = state["env_steps"], state["progress"]
        self.episodes, self.updates = state["episodes"], state["updates"]
        self._earlier_seconds, self.busy = state["seconds"], dict(state["busy"])
        self.ranges = Ranges(state["ranges"])
        self.warmed_up = state["warmed_up"] and tuple(state["warmed_up"])
