"""A target network."""

import copy
from typing import Any, Self

import torch
from torch import Tensor, nn

from distrl.networks.inputs import Standardizer


class Target(nn.Module):
    """A copy of a module that follows it. Call it, or its methods, as you would the module.

    Kept in a `LearnerModule`, it moves `tau` of the way after every `every` updates. None for
    `tau` is all of the way, and for `every` is after each update.
    """

    def __init__(self, online: nn.Module, tau: float | None = None, every: int | None = None):
        super().__init__()
        self.tau, self.every = 1.0 if tau is None else tau, 1 if every is None else every
        self.module = copy.deepcopy(online).requires_grad_(False)
        self._parameters_of = list(self.module.parameters()), list(online.parameters())
        # A buffer may be rebound, so it is looked up each time.
        saved = online.state_dict().keys()
        self._buffers_of = [
            (self.module.get_submodule(path), owner, name)
            for path, owner in online.named_modules()
            for name, _ in owner.named_buffers(recurse=False)
            if f"{path}.{name}".lstrip(".") in saved
        ]
        self.eval()

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("module"), name)

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        return self.module(*arguments, **keywords)

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    @torch.no_grad()
    def follow(self, share: float) -> None:
        """What is not a float is copied, and so is the normalisation, whose scale may jump."""
        copies: tuple[list[Tensor], list[Tensor]] = [], []
        own, online = map(list[Tensor], self._parameters_of)
        for behind, ahead, name in self._buffers_of:
            mine, theirs = behind._buffers[name], ahead._buffers[name]
            assert mine is not None
            assert theirs is not None
            if not mine.is_floating_point():
                mine.copy_(theirs)
                continue
            behinds, aheads = copies if isinstance(ahead, Standardizer) else (own, online)
            behinds.append(mine)
            aheads.append(theirs)
        if copies[0]:
            torch._foreach_copy_(*copies)
        if share == 1:
            torch._foreach_copy_(own, online)
        else:
            torch._foreach_lerp_(own, online, share)
