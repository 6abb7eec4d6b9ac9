"""Refuses a policy that uses weights which its versions would not reach."""

import sys
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from oxcart._rollouts.weights import Weights


class CheckedPolicy:
    """Its first call raises if it uses a trainable parameter that is not among `weights`."""

    def __init__(self, policy: Callable[..., Any], weights: Weights) -> None:
        self._policy, self._weights = policy, weights
        self._is_checked = False

    def __call__(self, *arguments: Any) -> Any:
        if self._is_checked:
            return self._policy(*arguments)
        self._is_checked = True
        may_compile = "torch._dynamo" in sys.modules  # It would trace the check too.
        eager: Any = torch.compiler.set_stance("force_eager") if may_compile else nullcontext()
        with eager, _OnlyParameters(self._weights.tensors()):
            return self._policy(*arguments)


class _OnlyParameters(TorchFunctionMode):
    def __init__(self, known: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self._known = set(map(id, known))

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        for each in tree_leaves((args, kwargs)):
            is_trained = isinstance(each, torch.nn.Parameter) and each.requires_grad
            if is_trained and id(each) not in self._known:
                raise ValueError(
                    f"the policy uses a parameter of shape {tuple(each.shape)} that cannot be "
                    "copied with it, as one in an attribute of a Python module or of a class. "
                    "Give the Rollout the model, one of its methods, or a function that refers to "
                    "the model itself. If the parameter is never trained, turn off its "
                    "requires_grad."
                )
        return func(*args, **(kwargs or {}))
