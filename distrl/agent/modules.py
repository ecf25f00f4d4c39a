"""The two modules of an agent: one acts, and one learns."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from distrl.agent.progress import Progress
from distrl.arrays import SAVED_ONLY, WEIGHTS, Array, Changes
from distrl.networks.encoders import Tensors
from distrl.networks.state import load_arrays, to_arrays


class Step(NamedTuple):
    """What a policy does in B envs."""

    action: Tensor
    state: Tensors | None = None
    """For the next call. None keeps it as it was."""
    extras: Tensors | None = None
    """Each [B, ...]. They are recorded with the step, and come back in the batch."""
    q: Tensor | None = None
    value: Tensor | None = None
    """Q of `action`, and the observation's value, each [B]. With both, a new transition's priority
    is its TD error. Without, it is the highest priority so far."""


class Update(NamedTuple):
    priorities: Tensor | None = None
    """[B], usually TD errors: their sign is dropped. None keeps the priorities as they were."""
    metrics: Mapping[str, Tensor | float] | None = None
    """The mean of each is logged, as `learner/<name>`."""


class Tables(NamedTuple):
    description: str
    entries: int
    """The most that they hold. Each step adds one at most."""
    entry_bytes: int


class PolicyModule(nn.Module):
    """What acts. By default its whole `state_dict` is broadcast, saved and exported.

    It may also define `value(observation)`, [B], and `q_values(observation)`, [B, actions], which
    a loaded policy then offers. With `distribution(observation)`, or `(observation, state)`, it is
    evaluated and saved as a policy that samples, where that is clearly better.
    """

    saved_only: ClassVar[tuple[str, ...]] = ()
    """Submodules that `forward` does not need, so that actors never get them."""

    def initial_state(self, count: int) -> Tensors:
        """Each [count, ...]. An env's state goes back to this at the start of each episode.

        If it has a `last_reward`, [count], distrl writes the env's reward there before each step.
        """
        return {}

    def forward(self, observation: Tensors, state: Tensors, explore: Tensor | None) -> Step:
        """`explore` is [B], from `Agent.exploration`. None asks for the best action."""
        raise NotImplementedError

    def saved_arrays(self) -> dict[str, Array]:
        """Copies of all that a file of this policy holds."""
        return to_arrays(self.state_dict())

    def load_saved_arrays(self, arrays: dict[str, Array]) -> None:
        load_arrays(self, arrays)

    def should_publish(self) -> bool:
        """Whether enough has changed, at the end of a train job."""
        return True

    def publish_changes(self) -> Changes:
        """Copies of what has changed since the last call; at first, of all. None removes a name.

        It does not wait for a GPU: the copies are whole once that has caught up.
        """
        changes: Changes = {WEIGHTS: {}}
        for name, array in to_arrays(self.state_dict(), waits=False).items():
            group = SAVED_ONLY if name.partition(".")[0] in self.saved_only else WEIGHTS
            changes.setdefault(group, {})[name] = array
        return changes

    def receive_changes(self, changes: Changes) -> None:
        """Takes each name that was published since the last call. The arrays are read-only."""
        if WEIGHTS in changes:
            load_arrays(self, changes[WEIGHTS] | changes.get(SAVED_ONLY, {}))

    def table_sizes(self) -> Tables | None:
        """Of what it keeps beside its `state_dict`. Such a policy has no ONNX form."""
        return None


class LearnerModule(nn.Module):
    """What learns. Its `state_dict` and the optimisers among its attributes go into checkpoints."""

    def __init__(self, policy: Any) -> None:
        super().__init__()
        self.policy = policy
        self._periodic: list[tuple[int, Callable[[Any, Progress], Update | None]]] = []

    def update(self, batch: Any, progress: Progress) -> Update | None:
        """`batch` is of the kind that the agent's `data` asks for."""
        raise NotImplementedError

    def prepare(self, rollouts: Any, progress: Progress) -> Tensors:
        """Gets queued steps before they are learned from, with gradients off.

        For `Rollouts`, it gives the `targets` of the round's minibatches, each [N, ...].
        """
        return {}

    def every(self, updates: int, work: Callable[[Any, Progress], Update | None]) -> None:
        """Has `work` called after every so many updates, with that update's arguments."""
        self._periodic.append((updates, work))

    def saved_arrays(self) -> dict[str, Array]:
        """Copies of all that a checkpoint holds of it, but for its policy and its optimisers."""
        return to_arrays(
            {k: v for k, v in self.state_dict().items() if not k.startswith("policy.")}
        )

    def load_saved_arrays(self, arrays: dict[str, Array]) -> None:
        load_arrays(self, self.policy.state_dict(prefix="policy.") | arrays)
