"""The evaluator that a run needs."""

from distrl.envs.stepping.batch import EnvBatch
from distrl.roles.evaluator import Evaluator, EvaluatorSpec
from distrl.roles.league import League
from distrl.roles.offline import LogsEvaluator
from distrl.roles.weights import Store
from distrl.watchdog import Watchdog


def evaluator_for(
    spec: EvaluatorSpec, store: Store, watchdog: Watchdog, lent: EnvBatch | None, restart: int
) -> Evaluator | LogsEvaluator:
    if spec.has_pool:
        return League(spec, store, watchdog, restart)
    if not spec.is_offline:
        return Evaluator(spec, store, watchdog, lent, restart)
    in_env = Evaluator(spec, store, watchdog, None, restart) if spec.envs else None
    return LogsEvaluator(spec, store, in_env)
