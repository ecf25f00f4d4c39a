"""REINFORCE (Williams 1992), on rounds of whole episodes."""

import math
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from distrl.agents.contract import CPU, AgentSpec, Decision
from distrl.agents.neural import Chooser, NeuralModel, masked
from distrl.arrays import MASK, Array, Observation, State
from distrl.config.settings import AgentSettings, LearnerSettings
from distrl.config.values import Count, NonNegative, Positive, Whole, value_at
from distrl.envs.records import Position
from distrl.errors import InputError
from distrl.networks.encoders import Tensors
from distrl.networks.network import Network
from distrl.networks.optimizer import Optimizer
from distrl.replay.data_spec import DataSpec, Rounds, rule_of
from distrl.replay.episodes import Episodes

LOG_PROBABILITY = "log_probability"
"""The column that holds log μ(a|s): how likely the action was under the weights acted on."""
FORBIDDEN = -1e9
"""The logit of a masked action. With −inf, its share of the entropy would be NaN."""
_LOG_ROOT_TAU = math.log(math.tau) / 2


class ReinforceSettings(AgentSettings):
    round_steps: Count = 2000
    """The fewest steps in an update. Episodes are never cut to fit."""
    max_lag_rounds: Whole = 0
    """How far actors may run ahead of the learner. At 0 this is the exact algorithm; above, each
    step is weighted by min(1, π/μ)."""
    standardize: bool = True
    """Gives each update's returns a mean of 0 and a deviation of 1."""
    baseline: bool = False
    """Subtracts a learned value from the returns, and bootstraps truncated episodes from it."""
    entropy_bonus: NonNegative = 0.0
    """The weight of the policy's entropy in the loss."""
    initial_std: Positive = 0.5
    """For continuous actions, which run from −1 to 1 here: the deviation before it is learned."""


def policy_loss(
    log_probability: Tensor, advantage: Tensor, log_probability_acted: Tensor | None
) -> Tensor:
    """Loss per step, shape [B]. Without `log_probability_acted`, the steps are the policy's own."""
    if log_probability_acted is not None:
        advantage = (
            advantage * (log_probability.detach() - log_probability_acted).clamp(max=0).exp()
        )
    return -log_probability * advantage


def standardized(values: Array) -> Array:
    """All zero if they are all the same, but for rounding."""
    deviation = values.std()
    if deviation <= 1e-12 * np.abs(values).max():
        return np.zeros_like(values)
    scaled: Array = (values - values.mean()) / deviation
    return scaled


class PolicyNetwork(Network):
    """The head gives a logit or a mean for each action, and then the baseline, if there is one.

    Means pass through a tanh. One far outside the bounds would only ever be clipped, and never
    learn its way back.
    """

    def __init__(self, spec: AgentSpec, settings: ReinforceSettings) -> None:
        self.size = spec.codec.actions.size
        super().__init__(spec.codec, spec.network, self.size + settings.baseline)
        self.log_std = None
        if spec.codec.actions.kind == "continuous":
            self.log_std = nn.Parameter(torch.full([self.size], math.log(settings.initial_std)))
        with torch.no_grad():  # No action starts with an advantage.
            for parameter in self.head.parameters():
                parameter.mul_(0.01)

    def judge(self, outputs: Tensor, observation: Tensors, action: Tensor) -> tuple[Tensor, Tensor]:
        """log π(a|s) and the entropy of π(·|s), each [B]."""
        head = outputs[:, : self.size]
        if self.log_std is not None:
            spread = (self.log_std + _LOG_ROOT_TAU).sum()
            distance = ((action - head.tanh()) / self.log_std.exp()).square().sum(1)
            return -distance / 2 - spread, (spread + self.size / 2).expand(len(head))
        logs = (
            head.where(observation[MASK], FORBIDDEN) if MASK in observation else head
        ).log_softmax(1)
        return logs.gather(1, action.unsqueeze(1)).squeeze(1), -(logs.exp() * logs).sum(1)


class PolicyModel(NeuralModel[PolicyNetwork]):
    def head(self, observation: Observation) -> Array:
        """The logits, or the means."""
        head = self.outputs(observation)[:, : self.network.size]
        if self.network.log_std is not None:
            return np.tanh(head)
        return np.where(observation[MASK], head, FORBIDDEN) if MASK in observation else head

    def greedy(self, observation: Observation) -> Array:
        head = self.head(observation)
        return head.argmax(axis=1) if self.network.log_std is None else head

    def chooser(self) -> Chooser:
        size, is_discrete = self.network.size, self.network.log_std is None

        def rule(outputs: Tensor, observation: Tensors) -> Tensor:
            head = outputs[:, :size]
            return masked(head, observation).argmax(1) if is_discrete else head.tanh()

        return Chooser(self.network, rule)

    def values(self, observation: Observation) -> Array:
        raise InputError("reinforce learns a policy and no Q, so it has no values. Use act.")

    q_values = values


class Sampler:
    def __init__(self, model: PolicyModel, rng: np.random.Generator) -> None:
        self._model, self._rng = model, rng

    def follow(self, position: Position) -> None:
        pass

    def act(self, observation: Observation, first: Array) -> Decision:
        head, log_std = self._model.head(observation), self._model.network.log_std
        if log_std is None:
            # The largest logit, each with Gumbel noise, is a draw from their softmax.
            action = (head + self._rng.gumbel(size=head.shape)).argmax(axis=1)
            log_probability = head[np.arange(len(head)), action] - np.logaddexp.reduce(head, axis=1)
        else:
            # The env gets it clipped. It is stored as drawn, which has this probability.
            noise, logs = (
                self._rng.standard_normal(head.shape, np.float32),
                log_std.detach().cpu().numpy(),
            )
            action = head + np.exp(logs) * noise
            log_probability = -(noise**2 / 2 + logs + _LOG_ROOT_TAU).sum(axis=1)
        return Decision(action, {LOG_PROBABILITY: log_probability})


class PolicyTrainer:
    def __init__(
        self, model: PolicyModel, settings: ReinforceSettings, learner: LearnerSettings
    ) -> None:
        self._model, self._settings, self._learner = model, settings, learner
        self.optimizer = Optimizer(model.flat, learner)
        self._metrics: dict[str, float] = {}

    def learn(self, episodes: Episodes, env_steps: int) -> None:
        """One update from all the steps. They pass through the network a batch at a time."""
        model, settings, steps = self._model, self._settings, episodes.stepped.nonzero()[0]
        values = self._baseline(episodes)
        returns = episodes.returns(values)
        advantages = returns - values
        if settings.standardize:
            advantages[steps] = standardized(advantages[steps])
        columns = {
            "action": episodes.action,
            "acted": episodes.columns[LOG_PROBABILITY],
            "advantage": advantages.astype(np.float32),
            "return": returns.astype(np.float32),
        }
        totals = torch.zeros(2, device=model.device)
        for index, rows in enumerate(self._batches(steps)):
            fields = model.tensors({name: column[rows] for name, column in columns.items()})
            sums = self._sums(model.tensors(episodes.observation(rows)), fields) / len(steps)
            self.optimizer.backward(sums[0], add=index > 0)
            totals += sums.detach()
        self.optimizer.step(value_at(self._learner.lr, env_steps))
        # Only now: the update must judge the steps by the very policy that took them.
        for rows in self._batches(steps):
            model.observe(model.tensors(episodes.observation(rows)))
        self._metrics = dict(zip(("loss", "entropy"), totals.tolist(), strict=True))
        self._metrics["value"] = float((values if settings.baseline else returns)[steps].mean())
        self._metrics["gradient_norm"] = float(self.optimizer.gradient_norm)

    def metrics(self) -> dict[str, float]:
        return self._metrics

    def state_dict(self) -> State:
        return {"optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state: State) -> None:
        self.optimizer.load_state_dict(state["optimizer"])

    def _batches(self, rows: Array) -> list[Array]:
        return np.array_split(rows, math.ceil(len(rows) / self._learner.batch_size))

    def _baseline(self, episodes: Episodes) -> Array:
        rows = np.arange(len(episodes.stepped))
        if not self._settings.baseline:
            return np.zeros(len(rows))
        batches = map(episodes.observation, self._batches(rows))
        return np.concatenate([self._model.outputs(batch)[:, -1] for batch in batches], dtype=float)

    def _sums(self, observation: Tensors, fields: Tensors) -> Tensor:
        """The loss and the entropy, each summed over a batch."""
        settings, network = self._settings, self._model.network
        outputs = network.forward(observation)
        log_probability, entropy = network.judge(outputs, observation, fields["action"])
        acted = fields["acted"] if settings.max_lag_rounds else None
        loss = (
            policy_loss(log_probability, fields["advantage"], acted)
            - settings.entropy_bonus * entropy
        )
        if settings.baseline:
            loss = loss + nn.functional.huber_loss(outputs[:, -1], fields["return"], "none")
        return torch.stack([loss.sum(), entropy.sum()])


class Reinforce:
    Settings: ClassVar[type[AgentSettings]] = ReinforceSettings
    actions: ClassVar[tuple[str, ...]] = ("discrete", "continuous")
    is_capturable: ClassVar[bool] = False

    def __init__(self, spec: AgentSpec) -> None:
        assert isinstance(spec.settings, ReinforceSettings)
        self.spec, self.settings = spec, spec.settings
        rounds = Rounds(self.settings.round_steps, self.settings.max_lag_rounds)
        self.data_spec = DataSpec(rule_of(self.settings), replay=False, queue=True, rounds=rounds)

    def model(self, device: torch.device = CPU) -> PolicyModel:
        return PolicyModel(lambda: PolicyNetwork(self.spec, self.settings), device)

    def behaviour(self, model: PolicyModel, envs: int, rng: np.random.Generator) -> Sampler:
        return Sampler(model, rng)

    def trainer(self, model: PolicyModel, settings: LearnerSettings) -> PolicyTrainer:
        return PolicyTrainer(model, self.settings, settings)
