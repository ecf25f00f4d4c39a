"""Acting through a `PolicyModule`: arrays in and out, and each env's state between steps."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from distrl import seeds
from distrl.agent import Agent, AgentSpec, PolicyModule, Position, Step, Tensors
from distrl.agents.builder import Q_BEST, Q_TAKEN, Decision, GreedyPolicy
from distrl.agents.checks import call, described, mistake, named, require_rows
from distrl.agents.model import TorchModel
from distrl.arrays import EXTRAS, MASK, Array, Observation, prefixed
from distrl.envs.actions import Factors
from distrl.errors import InputError, RunError
from distrl.networks.devices import as_tensors
from distrl.networks.graphs import unvalidated_distributions
from distrl.networks.state import to_arrays


class PolicyModel(TorchModel[PolicyModule]):
    def __init__(self, policy: PolicyModule, device: torch.device, spec: AgentSpec) -> None:
        super().__init__(policy, device, spec.settings, policy.saved_only)
        self._name, self._actions = spec.settings.name, spec.codec.actions

    @torch.inference_mode()
    def greedy(self, observation: Observation) -> Array:
        step = Stateless(self.module)(as_tensors(observation, self.device))
        return self._action(step, observation)

    def greedy_policy(self, envs: int) -> GreedyPolicy:
        state = self.initial_state(envs)

        @torch.inference_mode()
        def act(observation: Observation, playing: Array, first: Array) -> Array:
            self.restart(state, first)
            some = {name: values[playing] for name, values in state.items()}
            _, action = self.step(observation, some, None)
            for name, values in some.items():
                state[name] = state[name].to(values.dtype)
                state[name][playing] = values
            return action

        return act

    def values(self, observation: Observation) -> Array:
        return self._optional("value", observation)

    def q_values(self, observation: Observation) -> Array:
        if self._actions.kind != "discrete" and not hasattr(self.module, "q_values"):
            raise InputError("q_values is for discrete actions. Use value, or act.")
        return self._optional("q_values", observation)

    def exportable(self) -> nn.Module:
        return Stateless(self.module)

    def initial_state(self, envs: int) -> Tensors:
        state = call(self.module.initial_state, envs, returns=dict)
        for name, values in state.items():
            require_rows(self.module.initial_state, name, values, envs)
        return {name: values.to(self.device, copy=True) for name, values in state.items()}

    def restart(self, state: Tensors, first: Array) -> None:
        """Gives the envs that begin an episode their initial state."""
        if state and first.any():
            for name, values in self.initial_state(len(first)).items():
                kept = state[name].clone()
                kept[first] = values[first].to(kept.dtype)
                state[name] = kept

    def step(
        self, observation: Observation, state: Tensors, explore: Tensor | None
    ) -> tuple[Step, Array]:
        """Also gives the action as an array, and moves `state` on."""
        policy, names = self.module, set(state)
        step = call(policy, as_tensors(observation, self.device), state, explore, returns=Step)
        action = self._action(step.action, observation)
        if step.state is not None:
            if not isinstance(step.state, dict) or step.state.keys() != names:
                remedy = "Give a dict with the keys that initial_state gives."
                raise mistake(policy, f"gave {described(step.state)} as the state", remedy)
            for name, values in step.state.items():
                require_rows(policy, f"state[{name!r}]", values, len(action))
            state.update(step.state)
        return step, action

    def _action(self, tensor: Any, observation: Observation) -> Array:
        policy, size = self.module, self._actions.size
        count, is_index = len(next(iter(observation.values()))), self._actions.kind == "discrete"
        shape = (count,) if is_index else (count, size)
        fits = isinstance(tensor, Tensor) and tensor.shape == shape
        if not fits or tensor.is_floating_point() == is_index:
            remedy = f"Give {'integers' if is_index else 'floats'} of shape {list(shape)}."
            raise mistake(policy, f"gave {described(tensor)} as the action", remedy)
        action: Array = tensor.to("cpu", torch.int64 if is_index else torch.float32).numpy()
        if not is_index:
            if np.isnan(action).any():
                raise RunError("the policy gave NaN as an action. Lower learner.lr.")
            if self._actions.kind == "factored":
                self._check_elements(self._actions, action, observation.get(MASK))
        elif action.view(np.uint64).max() >= size:
            raise mistake(policy, "chose an action that the env lacks", f"Give 0 to {size - 1}.")
        elif MASK in observation and not observation[MASK][np.arange(count), action].all():
            remedy = "Pass its scores through distrl.agent.masked."
            raise mistake(policy, "chose an action that the mask forbids", remedy)
        return action

    def _check_elements(self, actions: Factors, action: Array, mask: Array | None) -> None:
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
            raise InputError(f"the policy of {self._name} has no values of this kind. Use act.")
        values = call(bound := getattr(self.module, method), as_tensors(observation, self.device))
        require_rows(
            bound, "its result", values, len(next(iter(observation.values()))), method == "value"
        )
        return self.reward_scale.in_env_units(to_arrays({method: values})[method])


class Stateless(nn.Module):
    """From observations to the best actions, for a policy that needs nothing else."""

    def __init__(self, policy: PolicyModule) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, observation: Tensors) -> Tensor:
        first = call(self.policy.initial_state, next(iter(observation.values())).shape[0])
        with unvalidated_distributions():
            step: Step = call(self.policy, observation, given := dict(first), None, returns=Step)
        if any(values is not first.get(name) for name, values in (step.state or given).items()):
            raise InputError(
                "this policy carries a state from step to step, so one observation does not decide "
                "its action. Play it with policy.new_episode()."
            )
        return step.action


class Behaviour:
    def __init__(
        self, agent: Agent, model: PolicyModel, envs: int, rng: np.random.Generator
    ) -> None:
        self._agent, self._model, self._state = agent, model, model.initial_state(envs)
        self._explore = torch.zeros(envs, device=model.device)
        torch.manual_seed(seeds.draw_seed(rng))

    def follow(self, position: Position) -> None:
        given = call(self._agent.exploration, position)
        numbers = np.asarray(given)
        if numbers.shape not in ((), (1,), self._explore.shape) or numbers.dtype.kind not in "biuf":
            remedy = "Give a number, or one for each of position.ranks."
            raise mistake(self._agent.exploration, f"gave {given!r:.60}", remedy)
        self._explore = torch.empty_like(self._explore).copy_(torch.tensor(numbers))

    def peek(self, observation: Observation) -> dict[str, Array]:
        state, self._state = self._state, dict(self._state)
        columns = self.act(observation, np.zeros(len(self._explore), bool)).columns
        self._state = state
        return columns

    @torch.inference_mode()
    def act(self, observation: Observation, first: Array) -> Decision:
        model, columns = self._model, {}
        model.restart(self._state, first)
        step, action = model.step(observation, self._state, self._explore)
        extras = named(model.module, "extras", step.extras)
        for name, values in extras.items():
            require_rows(model.module, f"extras[{name!r}]", values, len(action))
        if step.q is not None and step.value is not None:
            for name, column, values in (("q", Q_TAKEN, step.q), ("value", Q_BEST, step.value)):
                require_rows(model.module, name, values, len(action), is_flat=True)
                columns[column] = values.to("cpu", torch.float32).numpy()
        return Decision(action, columns | prefixed(EXTRAS, to_arrays(extras)))
