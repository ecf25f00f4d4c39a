"""A policy's value, and that of the logged behaviour, from episodes that were held out."""

import dataclasses
from collections.abc import Callable
from functools import cached_property

import numpy as np

from distrl.agent.acting import ActingModel
from distrl.arrays import Array
from distrl.envs.spaces.codec import Codec
from distrl.errors import InputError
from distrl.networks.devices import torch_state
from distrl.replay.logs import HeldOut, Logs
from distrl.roles.estimate import Estimate
from distrl.roles.estimation import corrections
from distrl.roles.estimation.corrections import Mean
from distrl.roles.estimation.differences import differences
from distrl.roles.estimation.models import Behaviour, Critic, Steps
from distrl.roles.estimation.visits import share_unlike_logs

LEAST_SUPPORT, FEWEST_EPISODES, MOST_UNLIKE, FEWEST_MATCHES = 0.9, 5, 0.4, 10
NEARNESS = 0.5
"""A continuous action counts as the policy's within about this share of the logs' deviation."""
NONE_HELD_OUT = Estimate(why_no_value="too few episodes were held out")


class Estimator:
    """Its networks learn from the episodes that the policy has seen, and from no others."""

    def __init__(self, held_out: HeldOut, codec: Codec, gamma: float) -> None:
        self._held_out, self._codec, self._gamma = held_out, codec, gamma
        self._seen = self._steps(held_out.seen)

    def to_choose(self, model: ActingModel, samples: bool) -> Mean | None:
        with torch_state(threads=1, seed=0):
            return self._value(self._steps(self._held_out.choosing), _chooser(model, samples))[1]

    def tested(self, model: ActingModel, samples: bool) -> Estimate:
        steps, choose = self._steps(self._held_out.test), _chooser(model, samples)
        with torch_state(threads=1, seed=0):
            found, mean = self._value(steps, choose)
            logged, rng = self._logged(), np.random.default_rng(0)
            unlike = share_unlike_logs(self._seen, choose(self._seen), rng) if mean else 0.0
        shown = differences(steps, choose(steps))
        found = dataclasses.replace(found, logged=logged and logged.value, differences=shown)
        if mean is None or logged is None:
            return found
        if found.episodes < FEWEST_EPISODES:
            return dataclasses.replace(found, why_no_value=NONE_HELD_OUT.why_no_value, checks={})
        if unlike > MOST_UNLIKE:
            why = f"it would spend {unlike:.0%} of its time where they have nothing like it"
            return dataclasses.replace(found, why_no_value=why, checks={})
        # There, it might do as badly or as well as any logged episode. The share is doubled, since
        # episodes that are pieced together keep coming back into the logs, and real ones need not.
        returns = self._seen.returns(np.full(self._seen.count, logged.value))[self._seen.starts]
        slack = 2 * unlike * np.ptp([*returns, mean.value]) * np.array([-1, 1])
        (low, high), (least, most) = (
            (slack + x.interval).tolist() for x in (mean, mean.less(logged))
        )
        return dataclasses.replace(
            found,
            value=mean.value,
            low=low,
            high=high,
            stderr=mean.stderr,
            gain_low=least,
            gain_high=most,
            verdict="better" if least > 0 else "worse" if most < 0 else "unknown",
        )

    def _steps(self, logs: Logs) -> Steps:
        return Steps(logs, self._codec, self._gamma)

    @cached_property
    def _behaviour(self) -> Behaviour:
        with torch_state(threads=1, seed=0):
            return Behaviour(self._seen, np.random.default_rng(0))

    def _value(
        self, steps: Steps, choose: Callable[[Steps], Array]
    ) -> tuple[Estimate, Mean | None]:
        rows, starts, episode = steps.rows, steps.starts, steps.layout.episode
        chances = self._behaviour.chances(steps, chosen := choose(steps))[rows]
        supported = float(np.mean(chances >= self._behaviour.least))
        found = Estimate(supported=supported, episodes=len(np.unique(episode[rows])))
        closeness, why = self._closeness(steps, chosen, chances), ""
        if supported < LEAST_SUPPORT:
            why = f"they back only {supported:.0%} of its actions"
        elif not len(starts) or closeness.sum() ** 2 <= FEWEST_MATCHES * (closeness**2).sum():
            why = "too few of their held-out steps are like its own"
        elif self._seen.discount[self._seen.rows].min() == 1:
            why = "no episode ends, and agent.gamma is 1"
        if why:
            return dataclasses.replace(found, why_no_value=why), None
        critic = Critic(self._seen, choose(self._seen), np.random.default_rng(0))
        (logged, q), (own, value) = critic.of(steps, steps.action), critic.of(steps, chosen)
        discount, first = steps.discount[rows], own[starts].mean(0)
        errors = steps.reward[rows] + discount * value[rows + 1] - q[rows]
        weights = corrections.weights(logged[rows], own[rows + 1], discount, first, closeness)
        mean = corrections.mean_of(value[starts], episode[starts], weights * errors, episode[rows])
        if steps.probability is not None:
            found = dataclasses.replace(found, checks=_checks(steps, chosen, value, q))
        return found, mean

    def _closeness(self, steps: Steps, chosen: Array, chances: Array) -> Array:
        """Of each logged action to the policy's."""
        logged, own = steps.action[steps.rows], chosen[steps.rows]
        if self._codec.actions.kind == "discrete":
            known = chances if steps.probability is None else steps.probability[steps.rows]
            return np.asarray((logged == own) / np.maximum(known, self._behaviour.least))
        deviation = logged.clip(*self._behaviour.usual).std(0)
        distances = (((logged - own) / (NEARNESS * deviation + 1e-6)) ** 2).mean(1)
        return np.asarray(np.exp(-distances / 2), float)

    def _logged(self) -> Mean | None:
        """The returns that were seen. Where an episode was cut, a critic gives the rest."""
        parts = [self._seen, *map(self._steps, self._held_out[1:])]
        layouts = zip(*(one.layout for one in parts), strict=True)
        _, episode, stepped, _, start = map(np.concatenate, layouts)
        if not start.any():
            return None
        tails, rows = np.concatenate(list(map(_tails, parts))) / start.sum(), stepped.nonzero()[0]
        values, terms = [np.zeros(one.count) for one in parts], np.zeros(len(rows))
        if tails.sum() > 1e-4:
            critic = Critic(self._seen, None, np.random.default_rng(0))
            features, values = map(list, zip(*(critic.of(one, None) for one in parts), strict=True))
            table, value = np.concatenate(features), np.concatenate(values)
            reward = np.concatenate([one.reward for one in parts])[rows]
            discount = np.concatenate([one.discount for one in parts])[rows]
            flow = table[rows], table[rows + 1], discount, tails @ table
            terms = corrections.weights(*flow, np.ones(len(rows)))
            terms *= reward + discount * value[rows + 1] - value[rows]
        returns = np.concatenate([x.returns(v) for x, v in zip(parts, values, strict=True)])
        return corrections.mean_of(returns[start], episode[start], terms, episode[rows])


def _chooser(model: ActingModel, samples: bool) -> Callable[[Steps], Array]:
    """The policy's action in each row of some steps."""

    def choose(steps: Steps) -> Array:
        rng = np.random.default_rng(0)
        try:
            if samples:
                return steps.everywhere(lambda x: model.sampled(steps.arrays(x), [rng] * len(x)))
            return steps.everywhere(lambda rows: model.greedy(steps.arrays(rows)))
        except InputError as error:
            raise InputError(f"this policy cannot be estimated from logs: {error}") from None

    return choose


def _tails(steps: Steps) -> Array:
    """For each row at which an episode was cut: the sum of the discounts from the starts to it."""
    reach, tails = 0.0, np.zeros(steps.count)
    columns = (one.tolist() for one in (steps.layout.start, steps.layout.stepped, steps.discount))
    for row, (starts, is_step, discount) in enumerate(zip(*columns, strict=True)):
        tails[row] = 0.0 if is_step else reach
        reach = (reach + starts) * discount
    return tails


def _checks(steps: Steps, chosen: Array, value: Array, q: Array) -> dict[str, float]:
    """Weighted importance sampling for each decision, and its doubly robust form (Thomas and
    Brunskill 2016). An episode that has ended keeps its weight."""
    assert steps.probability is not None
    rows, stepped = steps.starts.copy(), steps.layout.stepped
    ratio, fade, going = np.ones(len(rows)), np.ones(len(rows)), np.ones(len(rows), bool)
    sampled, robust = 0.0, float(value[rows].mean())
    while going.any():
        ratio[going] *= (steps.action[rows] == chosen[rows])[going] / steps.probability[rows[going]]
        if not ratio.any():
            return {"effective_episodes": 0.0}
        ratio /= ratio.sum()
        reward, share = steps.reward[rows], ratio * fade * going
        fade, later = fade * np.where(going, steps.discount[rows], 1), rows + going
        sampled += share @ reward + (ratio * fade * (going & ~stepped[later])) @ value[later]
        robust += share @ (reward + steps.discount[rows] * value[later] - q[rows])
        rows, going = later, going & stepped[later]
    return {
        "importance_sampling": float(sampled),
        "doubly_robust": float(robust),
        "effective_episodes": float(1 / (ratio**2).sum()),
    }
