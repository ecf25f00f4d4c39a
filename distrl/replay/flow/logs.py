"""Flow control for a run on logs alone: the learner works until its budget is used."""

from collections import deque

from distrl.replay.flow.control import FlowControl, FlowSpec, TrainJob
from distrl.replay.samples import ShardStatus


class LogsControl(FlowControl):
    def __init__(self, spec: FlowSpec, budget: int, period: int | None) -> None:
        """No train job runs past the `budget` of updates, or past a multiple of `period`."""
        super().__init__(spec)
        self._budget, self._period, self._most = budget, period or budget, spec.batches_per_call
        self._open: deque[int] = deque()

    @property
    def is_settled(self) -> bool:
        return not self._open

    def limit_calls(self, batches: int) -> None:
        self._most = batches

    def open_train_job(self, progress: int) -> TrainJob | None:
        promised = progress + sum(self._open)
        batches = min(self._most, self._budget - promised, self._period - promised % self._period)
        if batches <= 0 or not self.shards[0].size:
            return None
        self._open.append(batches)
        return TrainJob(promised, batches, [1.0])

    def close_train_job(self, version: int, shards: list[ShardStatus]) -> dict[str, float]:
        self._open.popleft()
        return {}
