"""The small networks that an estimate fits to the episodes that were trained on."""

import copy
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from distrl.arrays import Array, Observation
from distrl.config.settings import NetworkSettings
from distrl.envs.spaces.codec import Codec
from distrl.networks.devices import as_tensor
from distrl.networks.encoders import Encoder, Tensors
from distrl.replay.chunk import ReturnRule
from distrl.replay.logs import Logs
from distrl.replay.queued import EpisodeRows

WIDTH, BATCH, ROWS_AT_ONCE = 64, 256, 4096
FEWEST_UPDATES, MOST_UPDATES, UPDATES_PER_STEP = 600, 4000, 40
"""The last is for each step of the horizon, since values spread back one step at a time."""
BEHAVIOUR_UPDATES, CHECKS = 1200, 20
LEVELS = 15
"""Each element of a continuous action is cut into so many, to see which the logs hold."""
OUTLIERS = 0.005
"""This share at each end does not widen the levels. What lies well beyond has its own."""


class Steps:
    """Logs as arrays. `rows` are those of the steps, each of which is followed by its next."""

    def __init__(self, logs: Logs, codec: Codec, gamma: float) -> None:
        self._rows, source = (
            EpisodeRows([logs.chunk()], ReturnRule(gamma), codec.stack),
            logs.layout.source,
        )
        self.codec, self.layout, self.count = codec, logs.layout, len(source)
        self.rows, self.starts = self._rows.owned.nonzero()[0], logs.layout.start.nonzero()[0]
        self.action, self.reward = self._rows.action, self._rows.rewards
        self.discount, self.returns = self._rows.discounts, self._rows.returns
        self.probability = None if logs.probability is None else logs.probability[source]

    def arrays(self, rows: Array) -> Observation:
        return self._rows.observation(rows)

    def observation(self, rows: Array) -> Tensors:
        return {key: as_tensor(values) for key, values in self.arrays(rows).items()}

    def everywhere(self, function: Callable[[Array], Array | Tensor]) -> Array:
        """`function` of all rows, in parts."""
        parts = np.array_split(np.arange(self.count), 1 + self.count // ROWS_AT_ONCE)
        with torch.no_grad():
            return np.concatenate([np.asarray(function(rows)) for rows in parts])

    def as_input(self, action: Array) -> Tensor:
        if self.codec.actions.kind == "discrete":
            return nn.functional.one_hot(torch.from_numpy(action), self.codec.actions.size).float()
        return torch.from_numpy(action).float()


class Mlp(nn.Module):
    def __init__(self, steps: Steps, extra_inputs: int, outputs: int) -> None:
        super().__init__()
        self.encoder = Encoder(steps.codec, NetworkSettings())
        self.encoder.observe(steps.observation(steps.rows[:: 1 + len(steps.rows) // ROWS_AT_ONCE]))
        first = nn.Linear(self.encoder.width + extra_inputs, WIDTH)
        self.body = nn.Sequential(first, nn.SiLU(), nn.Linear(WIDTH, WIDTH), nn.SiLU())
        self.head = nn.Linear(WIDTH, outputs)

    def features(self, observation: Tensors, extra: Tensor | None = None) -> Tensor:
        encoded = self.encoder(observation)
        features: Tensor = self.body(encoded if extra is None else torch.cat([encoded, extra], 1))
        return features

    def forward(self, observation: Tensors, extra: Tensor | None = None) -> Tensor:
        outputs: Tensor = self.head(self.features(observation, extra))
        return outputs


class Critic:
    """Fitted Q evaluation (Le et al. 2019). Without a policy's actions, the behaviour's V."""

    def __init__(self, steps: Steps, chosen: Array | None, rng: np.random.Generator) -> None:
        """`chosen` is the policy's action in each row."""
        rows, logged = steps.rows, None if chosen is None else steps.action
        horizon = 1 / max(1e-3, 1 - steps.discount[rows].mean())
        returns = steps.returns(np.full(steps.count, steps.reward[rows].mean() * horizon))[rows]
        self._mean, self._scale = returns.mean(), returns.std() or abs(returns.mean()) or 1.0
        self._network = Mlp(steps, 0 if chosen is None else steps.codec.actions.size, 1)
        target = copy.deepcopy(self._network).requires_grad_(False)
        scaled = (steps.reward - (1 - steps.discount) * self._mean) / self._scale
        reward, discount = (torch.from_numpy(one).float() for one in (scaled, steps.discount))

        def loss(some: Array) -> Tensor:
            with torch.no_grad():
                for old, new in zip(target.parameters(), self._network.parameters(), strict=True):
                    old.lerp_(new, 0.1)
                following = target(*_inputs(steps, some + 1, chosen))[:, 0]
            value = self._network(*_inputs(steps, some, logged))[:, 0]
            return nn.functional.mse_loss(value, reward[some] + discount[some] * following)

        updates = UPDATES_PER_STEP * horizon + len(rows) / 20
        _fit(self._network, loss, rows, int(np.clip(updates, FEWEST_UPDATES, MOST_UPDATES)), rng)

    def of(self, steps: Steps, action: Array | None) -> tuple[Array, Array]:
        """In each row: the last hidden layer with a column of ones, and the value."""
        features = steps.everywhere(lambda x: self._network.features(*_inputs(steps, x, action)))
        with torch.no_grad():
            values = self._network.head(torch.from_numpy(features))[:, 0].double().numpy()
        return np.column_stack([features, np.ones(steps.count)]), self._mean + self._scale * values


class Behaviour:
    """The chance that the logged controller takes an action. It stops before it overfits."""

    def __init__(self, steps: Steps, rng: np.random.Generator) -> None:
        actions = steps.codec.actions
        self._shape = (
            (1, actions.size) if actions.kind == "discrete" else (actions.size, LEVELS + 2)
        )
        self.usual = np.quantile(steps.action[steps.rows], [OUTLIERS, 1 - OUTLIERS], axis=0)
        """The lowest and the highest continuous action, less outliers."""
        self._network = network = Mlp(steps, 0, self._shape[0] * self._shape[1])
        checked, rows = np.split(
            rng.permutation(steps.rows), [min(ROWS_AT_ONCE, 1 + len(steps.rows) // 5)]
        )
        kept: list[tuple[float, Tensors]] = []

        def loss(some: Array) -> Tensor:
            log_chances, chosen = self._levels(steps, some, steps.action)
            return -log_chances.gather(2, chosen).mean()

        def check() -> None:
            kept.append((float(loss(checked)), copy.deepcopy(network.state_dict())))

        _fit(network, loss, rows if len(rows) else checked, BEHAVIOUR_UPDATES, rng, check)
        network.load_state_dict(min(kept, key=lambda one: one[0])[1])
        self.least = min(0.02, 0.25 / actions.size) if actions.kind == "discrete" else 0.03
        """The logs back an action that has this chance."""

    def chances(self, steps: Steps, action: Array) -> Array:
        """In each row. Of a continuous action, that of its rarest element's level or the next."""

        def near(rows: Array) -> Tensor:
            log_chances, chosen = self._levels(steps, rows, action)
            distance = (torch.arange(self._shape[1]) - chosen).abs()
            reach = (chosen > 0) & (chosen <= LEVELS) & (steps.codec.actions.kind != "discrete")
            return (log_chances.exp() * (distance <= reach)).sum(2).amin(1)

        return steps.everywhere(near)

    def _levels(self, steps: Steps, rows: Array, action: Array) -> tuple[Tensor, Tensor]:
        """The log-probabilities [B, elements, levels], and the action's levels [B, elements, 1]."""
        chosen = torch.from_numpy(action[rows]).view(len(rows), -1, 1)
        if chosen.is_floating_point():
            low, high = torch.from_numpy(self.usual)[..., None]
            level = (chosen - low) / (high - low).clamp(min=1e-4) * LEVELS
            is_outside = (level - LEVELS / 2).abs() > LEVELS / 2 + 1
            chosen = 1 + level.clamp(0, LEVELS - 1).long() + is_outside * level.sign().long()
        logits: Tensor = self._network(steps.observation(rows)).view(-1, *self._shape)
        return logits.log_softmax(2), chosen


def _inputs(steps: Steps, rows: Array, action: Array | None) -> tuple[Tensors, Tensor | None]:
    return steps.observation(rows), None if action is None else steps.as_input(action[rows])


def _fit(
    network: nn.Module,
    loss: Callable[[Array], Tensor],
    rows: Array,
    updates: int,
    rng: np.random.Generator,
    check: Callable[[], None] = lambda: None,
) -> None:
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05, fused=True)
    for update in range(updates):
        optimizer.param_groups[0]["lr"] = 4e-3 * (1 - update / updates)
        optimizer.zero_grad()
        loss(rows[rng.integers(len(rows), size=BATCH)]).backward()
        optimizer.step()
        if (update + 1) % (updates // CHECKS) == 0:
            with torch.no_grad():
                check()
