"""What a runtime offers: `prepared(plan)`, a context that gives the fitted plan and a `Runner`.

It is entered before the run directory is made, so that a wrong address leaves no run behind.
"""

from collections.abc import Callable

from distrl.runtime.driver.recorder import Recorder
from distrl.runtime.plan import Plan
from distrl.storage.checkpoints.manager import Checkpoint

TakeStart = Callable[[], Checkpoint]
"""Hands the first checkpoint over, once, so that it is freed when it has been used."""
Runner = Callable[[Plan, Recorder, TakeStart], None]
