"""Acting through a `PolicyModule`: arrays in and out, and each env's state between steps."""

import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from distrl.agent import Agent, PolicyModule, Position, Step, Tensors, distributions
from distrl.agent.checks import call, described, mistake, named, require_rows
from distrl.agent.model import Model
from distrl.arrays import EXTRAS, LAST_REWARD, MASK, Array, Observation, prefixed
from distrl.envs.spaces.actions import FactoredActions
from distrl.envs.stepping.records import Act
from distrl.errors import InputError, RunError
from distrl.networks import devices
from distrl.networks.devices import as_tensors
from distrl.networks.graphs import unvalidated_distributions
from distrl.networks.state import storable, to_arrays
from distrl.networks.tape.accelerator import Accelerator
from distrl.replay.chunk import Q_BEST, Q_TAKEN, STATE

Decision = tuple[Array, dict[str, Array]]
"""The actions, and the columns that are recorded with them."""
_HAS_STATE = (
    "this policy carries a state from step to step, so one observation does not decide its action. "
    "Play it with policy.new_episode()."
)


class ActingModel(Model):
    """Observations have a batch axis. Values are the env's, times any fixed reward scale."""

    @torch.inference_mode()
    def greedy(self, observation: Observation) -> Array:
        """Raises `InputError` if the action depends on earlier steps too."""
        first = self.initial_state(len(next(iter(observation.values()))))
        with unvalidated_distributions():
            step = self.step(as_tensors(observation, self.device), first, None)
        if carries_state(first, step.state or {}):
            raise InputError(_HAS_STATE)
        return self.allowed(step.action.numpy(), observation)

    def acting(self, samples: bool, rngs: list[np.random.Generator]) -> Act:
        """Without exploration, in as many envs as there are generators."""
        state = self.initial_state(len(rngs))

        @torch.inference_mode()
        def act(observation: Observation, playing: Array, first: Array, reward: Array) -> Array:
            self.move_on(state, first, reward)
            before = self.rows_of(state, playing)
            if samples:
                action = self.sampled(observation, [rngs[i] for i in playing.nonzero()[0]], before)
            if state or not samples:
                step = self.step(as_tensors(observation, self.device), before, None)
                self.write_rows(state, playing, step.state or {})
            return action if samples else self.allowed(step.action.numpy(), observation)

        return act

    @property
    def can_sample(self) -> bool:
        """A policy with a state says, by taking it, that it does not depend on the action."""
        if (method := getattr(self.module, "distribution", None)) is None:
            return False
        return not self.initial_state(1) or "state" in inspect.signature(method).parameters

    @torch.inference_mode()
    def distribution(self, observation: Observation, state: Tensors | None = None) -> Observation:
        if state is None and self.initial_state(1):
            raise InputError(_HAS_STATE)
        seen = as_tensors(self.spec.codec.without_privileged(observation), self.device)
        return to_arrays(distributions.parameters(self.module, seen, state))

    def sampled(
        self,
        observation: Observation,
        rngs: list[np.random.Generator],
        state: Tensors | None = None,
    ) -> Array:
        """Each row's action is drawn from its own generator."""
        found = self.distribution(observation, state)
        action = distributions.drawn(found, self.spec.codec.actions, rngs)
        return self.allowed(action, observation)

    def values(self, observation: Observation) -> Array:
        return self._optional("value", observation)

    def q_values(self, observation: Observation) -> Array:
        if self.spec.codec.actions.kind != "discrete" and not hasattr(self.module, "q_values"):
            raise InputError("q_values is for discrete actions. Use value, or act.")
        return self._optional("q_values", observation)

    def initial_state(self, envs: int) -> Tensors:
        state = call(self.module.initial_state, envs, returns=dict)
        for name, values in state.items():
            require_rows(self.module.initial_state, name, values, envs)
        return {name: values.to(self.device, copy=True) for name, values in state.items()}

    def move_on(self, state: Tensors, first: Array, reward: Array | None) -> None:
        """Writes the last rewards in, and resets the state of the envs that begin an episode."""
        if LAST_REWARD in state and reward is not None:
            state[LAST_REWARD] = torch.tensor(reward, dtype=torch.float32, device=self.device)
        if state and first.any():
            rows = self._rows(first)
            for name, values in self.initial_state(len(first)).items():
                kept = state[name].clone()
                kept[rows] = values[rows].to(kept.dtype)
                state[name] = kept

    def step(self, observation: Tensors, state: Tensors, explore: Tensor | None) -> Step:
        """The policy's, with its form checked. `state` is always the whole next one."""
        policy, rows, state = self.module, len(next(iter(observation.values()))), dict(state)
        observation = self.spec.codec.without_privileged(observation)
        names, step = set(state), call(policy, observation, state, explore, returns=Step)
        actions = self.spec.codec.actions
        shape = (rows,) if (is_index := actions.kind == "discrete") else (rows, actions.size)
        fits = isinstance(step.action, Tensor) and step.action.shape == shape
        if not fits or step.action.is_floating_point() == is_index:
            remedy = f"Give {'integers' if is_index else 'floats'} of shape {list(shape)}."
            raise mistake(policy, f"gave {described(step.action)} as the action", remedy)
        if step.state is not None:
            if not isinstance(step.state, dict) or step.state.keys() != names:
                remedy = "Give a dict with the keys that initial_state gives."
                raise mistake(policy, f"gave {described(step.state)} as the state", remedy)
            for name, values in step.state.items():
                require_rows(policy, f"state[{name!r}]", values, rows)
        action = step.action.to("cpu", torch.int64 if is_index else torch.float32)
        return Step(action, step.state or state, *step[2:])

    def rows_of(self, state: Tensors, some: Array) -> Tensors:
        return {name: values[self._rows(some)] for name, values in state.items()}

    def write_rows(self, state: Tensors, some: Array, new: Tensors) -> None:
        for name, values in new.items():
            state[name] = state[name].to(values.dtype).index_put((self._rows(some),), values)

    def allowed(self, action: Array, observation: Observation) -> Array:
        """The action, unless the env could not take it."""
        policy, actions, mask = self.module, self.spec.codec.actions, observation.get(MASK)
        if actions.kind != "discrete":
            if np.isnan(action).any():
                raise RunError("the policy gave NaN as an action. Lower learner.lr.")
            if actions.kind == "factored":
                self._check_elements(actions, action, mask)
        elif np.count_nonzero(action.view(np.uint64) >= actions.size):
            remedy = f"Give 0 to {actions.size - 1}."
            raise mistake(policy, "chose an action that the env lacks", remedy)
        elif mask is not None and not mask[np.arange(len(action)), action].all():
            remedy = "Pass its scores through distrl.agent.masked."
            raise mistake(policy, "chose an action that the mask forbids", remedy)
        return action

    def _rows(self, flags: Array) -> Tensor:
        return torch.from_numpy(flags.nonzero()[0]).to(self.device)

    def _check_elements(self, actions: FactoredActions, action: Array, mask: Array | None) -> None:
        given = action[:, : len(actions.sizes)]
        indices = given.clip(0, np.array(actions.sizes) - 1).astype(int)
        if (indices != given).any():
            remedy = "Give each discrete element a whole number from 0, below its size."
            raise mistake(self.module, "chose an action that the env lacks", remedy)
        if mask is not None and not np.take_along_axis(mask, indices + actions.offsets, 1).all():
            remedy = "Draw it from the agent's action_head."
            raise mistake(self.module, "chose an action that the mask forbids", remedy)

    @torch.inference_mode()
    def _optional(self, method: str, observation: Observation) -> Array:
        if not hasattr(self.module, method):
            raise InputError(
                f"the policy of {self.spec.settings.name} has no values for {method}. Use act."
            )
        values = call(bound := getattr(self.module, method), as_tensors(observation, self.device))
        require_rows(
            bound, "its result", values, len(next(iter(observation.values()))), method == "value"
        )
        array = to_arrays({method: values})[method]
        return self.reward_scale.in_env_units(array) if self.is_scaled else array


class Greedy(nn.Module):
    """From observations and a state to the best actions and the next state."""

    def __init__(self, policy: PolicyModule) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, observation: Tensors, state: Tensors | None) -> tuple[Tensor, Tensors]:
        """With no `state`, it starts from the initial one."""
        if state is None:
            state = call(self.policy.initial_state, next(iter(observation.values())).shape[0])
        with unvalidated_distributions():
            step: Step = call(self.policy, observation, given := dict(state), None, returns=Step)
        return step.action, step.state or given


def carries_state(before: Tensors, after: Tensors) -> bool:
    """Whether acting greedily depends on earlier steps. A state may serve exploration alone."""
    return LAST_REWARD in before or any(one is not before.get(name) for name, one in after.items())


class Behaviour:
    """How an actor's rows act and explore, and their state between steps."""

    def __init__(
        self, agent: Agent, model: ActingModel, envs: int, seed: int, records_state: bool
    ) -> None:
        self._agent, self.model, self._state = agent, model, model.initial_state(envs)
        self._explore, self._records_state = np.zeros(envs, np.float32), records_state
        devices.seed(seed, model.device)
        self._accelerator = Accelerator(model.module, agent)
        self._decide = self._accelerator.taped(self._step)
        self._decided: Any = None
        self._arrays: Decision

    def follow(self, position: Position) -> None:
        """Called before each rollout, for schedules."""
        given = call(self._agent.exploration, position)
        numbers = np.asarray(given)
        if numbers.shape not in ((), (1,), self._explore.shape) or numbers.dtype.kind not in "biuf":
            remedy = "Give a number, or one for each of position.ranks."
            raise mistake(self._agent.exploration, f"gave {given!r:.60}", remedy)
        self._explore = np.full_like(self._explore, numbers)
        self._accelerator.verify()

    def peek(self, observation: Observation, reward: Array) -> Decision:
        """One that is not carried out, as on a last observation. No state moves on."""
        state, self._state = self._state, dict(self._state)
        decision = self.act(observation, np.zeros(len(self._explore), bool), reward)
        self._state = state
        return decision

    def act(
        self,
        observation: Observation,
        first: Array,
        reward: Array | None = None,
        ready: Array | None = None,
    ) -> Decision:
        """The arguments are for all rows. With `ready`, it decides for those alone."""
        model, state, explore = self.model, self._state, self._explore
        if state:
            model.move_on(state, first if ready is None else first & ready, reward)
        if ready is not None:
            observation = {key: values[ready] for key, values in observation.items()}
            state, explore = model.rows_of(state, ready), explore[ready]
        before = prefixed(STATE, to_arrays(state)) if self._records_state else {}
        decided = action, after, recorded = self._decide((observation, state, explore))
        if decided is not self._decided:  # A tape gives the same tensors each time.
            self._decided = decided
            self._arrays = action.numpy(), {name: one.numpy() for name, one in recorded.items()}
        if ready is None:
            self._state = {name: values.clone() for name, values in after.items()}
        else:
            model.write_rows(self._state, ready, after)
        columns = {name: values.copy() for name, values in self._arrays[1].items()}
        return model.allowed(self._arrays[0].copy(), observation), before | columns

    @torch.no_grad()
    def _step(self, given: tuple[Any, Tensors, Tensor]) -> tuple[Tensor, Tensors, Tensors]:
        """The action, the next state and the columns. It is all that a tape has to repeat."""
        (observation, state, explore), policy = given, self.model.module
        seen = {key: values.to(self.model.device) for key, values in observation.items()}
        step, rows, columns = (
            self.model.step(seen, state, explore.to(self.model.device)),
            len(explore),
            {},
        )
        for name, values in named(policy, "extras", step.extras).items():
            require_rows(policy, f"extras[{name!r}]", values, rows)
            columns[f"{EXTRAS}/{name}"] = storable(values).cpu()
        if step.q is not None and step.value is not None:
            for name, column, values in (("q", Q_TAKEN, step.q), ("value", Q_BEST, step.value)):
                require_rows(policy, name, values, rows, is_flat=True)
                columns[column] = values.detach().to("cpu", torch.float32)
        return step.action, step.state or {}, columns
