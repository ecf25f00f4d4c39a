"""Training through a `LearnerModule`: its schedules, its periodic work and its saved state."""

import functools
from collections.abc import Callable, Iterator, Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import keystr, tree_flatten_with_path

from distrl.agent import Agent, LearnerModule, Progress, Target, Tensors, Update
from distrl.agent.checks import call, described, mistake, named, require_rows
from distrl.agent.model import Model, observe, parts
from distrl.arrays import State
from distrl.networks import devices
from distrl.networks.optimizer import Optimizer
from distrl.networks.precision import follow_precision
from distrl.networks.state import load_optimizer_state, optimizer_state
from distrl.networks.tape.accelerator import Accelerator
from distrl.replay.kinds.kind import Kind
from distrl.replay.queued import EpisodeRows
from distrl.replay.reward_scale import RewardScale

Work = Callable[[Any], Update]


class Trainer:
    def __init__(self, agent: Agent, data: Kind, model: Model, for_graph: bool) -> None:
        self.agent, self._data, self._model = agent, data, model
        self.device, self.batch_size = model.device, agent.learner_settings.batch_size
        agent._optimizers.clear()
        # Modules are made on the CPU, as the actors' are, and may copy or call the policy.
        devices.move(model.module, devices.CPU)
        agent._is_making_learner = True
        try:
            module = call(agent.make_learner, model.module, returns=LearnerModule)
        finally:
            agent._is_making_learner = False
        self.module: LearnerModule = module.train()
        devices.move(module, model.device)
        if module.policy is not model.module:
            remedy = "Pass on the one that it was given, which is the one that acts."
            raise mistake(agent.make_learner, "made a learner of another policy", remedy)
        follow_precision(module, model.bf16)
        self.progress, self._targets = Progress(model.device), parts(module, Target)
        self.optimizers = _optimizers(module)
        self._own_optimizers = list(agent._optimizers)
        for optimizer in self._own_optimizers:
            optimizer.follow_parameters()
        self._check_optimizers()
        for optimizer in self._own_optimizers:
            optimizer.lr = self.progress.at(optimizer.schedule)
            if not for_graph:
                optimizer.compile()
        periods, methods = zip((1, module.update), *module._periodic, strict=True)
        for period in (*periods, *(target.every for target in self._targets)):
            if not isinstance(period, int) or period < 1:
                raise mistake(type(module), f"has a period of {period!r}", "Give a number from 1.")
        self._periods = periods
        self.work: list[Work] = [functools.partial(self._run, method) for method in methods]
        """The update, and then each piece of periodic work. Graphs may take their places."""
        self._accelerator = Accelerator(module, agent)
        if model.device.type == "cpu" and not for_graph:
            self.work = list(map(self._accelerator.taped, self.work))
        self._metrics: dict[str, Tensor | float] = {}

    def observe(self, observation: Mapping[str, Tensor]) -> None:
        observe(self.module, observation)

    def update(self, batch: Any, clock: int, all_due: bool = False) -> Tensor | None:
        """With `all_due`, it does all the periodic work too."""
        progress, priorities = self.progress, None
        progress._move_to(clock)
        progress._reward_factor = (scale := self._model.reward_scale).factor
        batch = self._data.scaled(batch, scale) if self._data.is_scaled else batch
        if progress._updates == 0:  # The normalisation has just seen its first data.
            for target in self._targets:
                target.follow(1.0)
        for period, work in zip(self._periods, self.work, strict=True):
            if all_due or (progress._updates + 1) % period == 0:
                result = work(batch)
                priorities = priorities if result.priorities is None else result.priorities.clone()
                self._metrics |= result.metrics or {}
        progress._updates += 1
        for target in self._targets:
            if all_due or progress._updates % target.every == 0:
                target.follow(target.tau)
        return priorities

    def batches(self, rows: EpisodeRows, clock: int) -> Iterator[Any]:
        """Those of queued steps, each for `update`."""
        self.progress._move_to(clock)
        return self._data.batches(rows, self)

    def fit_reward_scale(self, rows: EpisodeRows) -> RewardScale:
        self._model.fit_reward_scale(rows.rewards[rows.owned], rows.discounts[rows.owned], 1)
        return self._model.reward_scale

    def prepare(self, batch: Any) -> Tensors:
        with torch.no_grad():
            targets: Tensors = call(self.module.prepare, batch, self.progress, returns=dict)
        self._accelerator.verify()
        for name, values in targets.items():
            require_rows(self.module.prepare, repr(name), values, len(batch.action))
        return targets

    def metrics(self) -> dict[str, float]:
        self._check_optimizers()
        means = [
            torch.as_tensor(one).float().mean().to(self.device) for one in self._metrics.values()
        ]
        return dict(zip(self._metrics, torch.stack(means).tolist() if means else (), strict=True))

    def state_dict(self) -> State:
        module = self.module
        return {
            "updates": self.progress._updates,
            "module": call(module.saved_arrays),
            "optimizers": {k: optimizer_state(v, module) for k, v in self.optimizers.items()},
        }

    def load_state_dict(self, state: State) -> None:
        self.progress._updates, self._metrics = state["updates"], {}
        module = self.module
        try:
            module.load_saved_arrays(state["module"])
            for name, optimizer in self.optimizers.items():
                load_optimizer_state(optimizer, module, state["optimizers"][name])
        except (RuntimeError, KeyError, AttributeError) as error:
            what = f"no longer fits the checkpoint ({str(error).splitlines()[-1].strip():.200})"
            remedy = "Undo the change, or start a new run with init_from."
            raise mistake(type(module), what, remedy) from None
        self._accelerator.verify()

    def _check_optimizers(self) -> None:
        for optimizer in self._own_optimizers:
            if optimizer not in self.optimizers.values():
                remedy = "Keep it in an attribute, a list or a dict."
                raise mistake(type(self.module), "hides an optimizer, which is not saved", remedy)
            if not optimizer.holds_parameters():
                what = "shares parameters between optimizers, or has moved them"
                raise mistake(type(self.module), what, "Give each to one, or use torch.optim.")

    def _run(self, method: Callable[..., Any], batch: Any) -> Update:
        priorities, metrics = call(method, batch, self.progress, returns=Update | None) or Update()
        if priorities is not None and hasattr(batch, "importance"):
            require_rows(method, "priorities", priorities, len(batch.reward), is_flat=True)
            priorities = priorities.detach().float()
        detached: dict[str, Tensor | float] = {}
        for name, value in named(method, "metrics", metrics).items():
            if not isinstance(value, Tensor | Real):
                raise mistake(method, f"gave {described(value)} as {name}", "Give numbers.")
            detached[name] = value.detach() if isinstance(value, Tensor) else float(value)
        return Update(priorities, detached)


def _optimizers(module: LearnerModule) -> dict[str, Any]:
    """By where they are kept: in attributes, also inside lists and dicts."""
    found, own, modules = {}, set(module.parameters()), set(module.modules())
    for place, owner in module.named_modules():
        for (attribute, *path), value in tree_flatten_with_path(vars(owner))[0]:
            name = f"{place}.{attribute.key}{keystr(tuple(path))}".lstrip(".")  # type: ignore[attr-defined]
            if isinstance(value, torch.optim.lr_scheduler.LRScheduler):
                remedy = "Set the rate from progress.env_steps, or use the agent's optimizer."
                raise mistake(type(module), f"has a scheduler, {name}, which is not saved", remedy)
            is_suspect = owner in (module, module.policy) or isinstance(value, Target)
            if isinstance(value, torch.nn.Module) and is_suspect and value not in modules:
                remedy = "Keep it in an nn.ModuleList or an nn.ModuleDict."
                raise mistake(type(owner), f"has a module, {name}, which is not saved", remedy)
            if isinstance(value, Optimizer):
                trained = value.parameters
            elif isinstance(value, torch.optim.Optimizer):
                trained = [one for group in value.param_groups for one in group["params"]]
            else:
                continue
            if not own.issuperset(trained):
                remedy = "Keep it in an attribute, as a module or an nn.Parameter."
                raise mistake(type(module), f"does not hold a tensor that {name} trains", remedy)
            found[name] = value
    return found
