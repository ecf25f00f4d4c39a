"""Every role in a process of its own. The driver starts them, watches them and records."""

import dataclasses
from collections.abc import Callable

from distrl.checkpoints.shelf import Checkpoint
from distrl.errors import InputError
from distrl.plan import Plan
from distrl.runs import starts
from distrl.runs.recorder import Recorder
from distrl.runtime import ray_start
from distrl.runtime.budget import Budget

ray = ray_start.import_ray()
from distrl.runtime.ray_team import Setback, Team  # noqa: E402


def run(plan: Plan, recorder: Recorder, take_start: Callable[[], Checkpoint]) -> None:
    _check_sendable(plan)
    # Weights are held by each role and in flight, and samples while two lessons overlap.
    store_bytes = 2**28 + 20 * plan.footprint.nbytes + 4 * (plan.call_bytes + plan.dictionary_bytes)
    kind, _, index = plan.learner.device.partition(":")
    gpu = int(index or 0) if kind == "cuda" else None
    # Ray shows the learner its GPU alone, as the first.
    plan = dataclasses.replace(plan, learner=dataclasses.replace(plan.learner, device=kind))
    with ray_start.private_ray(plan.processes, gpu, store_bytes) as logs:
        budget = Budget(plan.config)
        team = Team(plan, recorder, budget, logs, take_start())
        while (setback := team.run()) is not None and not recorder.stop_request:
            _start_again(recorder, budget, setback)
            team = Team(plan, recorder, budget, logs, _rewound(plan, recorder))


def _start_again(recorder: Recorder, budget: Budget, setback: Setback) -> None:
    budget.spend(setback.name, setback.cause)
    recorder.restarts += 1
    recorder.log.alert(f"{setback.cause} The run goes back to its last checkpoint.")


def _rewound(plan: Plan, recorder: Recorder) -> Checkpoint:
    start = starts.latest_checkpoint(plan, recorder.path, recorder.log.alert)
    recorder.rewind(start)
    return start


def _check_sendable(plan: Plan) -> None:
    try:
        ray.cloudpickle.dumps(plan.actor)
    except Exception as error:
        raise InputError(
            f"the env's class or factory cannot be sent to the actors: {error}. Create that object "
            "inside it, move it to a file (env.id=file.py:Class), or set runtime=inline."
        ) from None
