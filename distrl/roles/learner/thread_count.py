"""Choosing the learner's threads by how fast they really are, as other processes come and go."""

SECONDS_TO_JUDGE = 0.25
"""Of updates, with one count."""
FEWEST_STAYS, MOST_STAYS = 4, 128
"""Such spans between two trials. Each trial that fails makes the next wait four times as long."""
GAIN, SLOWDOWN = 1.05, 1.4
"""A count that is so much faster takes over. One that gets so much slower is tried at once."""


class ThreadCount:
    """Now and then it tries half or twice as many, up to `most`, and keeps the faster."""

    def __init__(self, most: int) -> None:
        self._counts = [most >> halvings for halvings in range(most.bit_length())]
        self._kept = self._used = 0
        """Places in `_counts`."""
        self._direction, self._stays, self._stays_left = 1, FEWEST_STAYS, FEWEST_STAYS
        self._rate: float | None = None
        """Updates a second with the kept count, smoothed."""
        self._updates, self._seconds = 0, 0.0

    def after(self, seconds: float) -> int:
        """Takes the time of an update, and gives the count for the next."""
        self._updates, self._seconds = self._updates + 1, self._seconds + seconds
        if self._seconds >= SECONDS_TO_JUDGE and len(self._counts) > 1:
            self._judge(self._updates / self._seconds)
            self._updates, self._seconds = 0, 0.0
        return self._counts[self._used]

    def _judge(self, rate: float) -> None:
        known = self._rate or rate
        if self._used == self._kept:
            has_slowed = rate * SLOWDOWN < known
            self._rate, self._stays_left = (
                rate if has_slowed else (known + rate) / 2,
                self._stays_left - 1,
            )
            if has_slowed or not self._stays_left:
                if not 0 <= self._kept + self._direction < len(self._counts):
                    self._direction = -self._direction
                self._used += self._direction
            return
        if rate > GAIN * known:
            self._kept, self._rate, self._stays = self._used, rate, FEWEST_STAYS
        else:
            self._used, self._direction = self._kept, -self._direction
            self._stays = min(4 * self._stays, MOST_STAYS)
        self._stays_left = self._stays
