"""The one rate limiter of a run."""


class RateLimiter:
    """Holds the replay ratio by making whichever side is ahead wait.

    After `start`, the balance is ratio × steps − samples. The learner may take what the balance
    holds. An actor may begin a rollout if the balance would stay within the slack once all rollouts
    under way are in. The slack has room for a sample call and two rollouts of every actor, so one
    side can always move, and actors work while the learner does. It has no state to save: the
    balance starts afresh with the roles.
    """

    def __init__(
        self, ratio: float | None, samples_per_call: int, rollout_steps: int, actors: int = 1
    ) -> None:
        self._ratio, self._rollout_steps = ratio, rollout_steps
        self.samples_per_call, self.actors = samples_per_call, actors
        self.started = False
        self._steps = 0
        self._samples = 0

    @property
    def slack(self) -> float:
        return self.samples_per_call + 2 * (self._ratio or 0) * self._rollout_steps * self.actors

    @property
    def balance(self) -> float:
        return (self._ratio or 0) * self._steps - self._samples

    def start(self) -> None:
        """Ends the warm-up, in which steps are free. The balance starts from zero."""
        self.started, self._steps, self._samples = True, 0, 0

    def may_step(self, steps_under_way: int) -> bool:
        """Whether there is room for these steps: those of all open rollouts, and of a new one."""
        if self._ratio is None or not self.started:
            return True
        return self.balance + self._ratio * steps_under_way <= self.slack

    def samples_allowed(self, wanted: int) -> int:
        if not self.started:
            return 0
        return wanted if self._ratio is None else min(wanted, int(self.balance))

    def stepped(self, steps: int) -> None:
        self._steps += steps

    def sampled(self, samples: int) -> None:
        self._samples += samples
