"""One eager call of the module, with all that went into and came out of its loaded models."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from onnx_fx._torch import pytree
from onnx_fx.runtime.module import OnnxModule


class Call(NamedTuple):
    model: OnnxModule
    given: tuple[Any, ...]  # as the wrapper passed them
    outputs: list[Any]


@contextlib.contextmanager
def replacing(models: list[OnnxModule], method: str, by: Callable[..., Any]) -> Iterator[None]:
    """`by` takes the model, the method that it replaces, and the arguments."""
    before = [vars(model).get(method) for model in models]
    for model in models:
        vars(model)[method] = partial(by, model, getattr(model, method))
    try:
        yield
    finally:
        for model, own in zip(models, before):
            del vars(model)[method]
            vars(model).update({} if own is None else {method: own})


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        yield


def as_outputs(model: OnnxModule, results: Any) -> list[Any]:
    return [results] if len(model._outputs) == 1 else list(results)


def copied(values: Any) -> Any:
    """The wrapper may change tensors in place."""
    return pytree.tree_map_only(Tensor, lambda x: x.detach().clone(), values)


class Example:
    """`leaves` are the arguments, taken apart as far as ONNX would."""

    def __init__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.module = module
        self.models = [child for child in module.modules() if isinstance(child, OnnxModule)]
        kinds = {port.kind for model in self.models for port in model._inputs}

        def is_leaf(value: Any) -> bool:
            is_map = isinstance(value, dict) and value is not kwargs and "map" in kinds
            return is_map or (isinstance(value, list) and "sequence" in kinds)

        found, self.spec = pytree.tree_flatten_with_path((args, kwargs), is_leaf)
        self.paths, self.leaves = [path for path, _ in found], [leaf for _, leaf in found]
        self.calls: list[Call] = []
        self.passed = copied(self.leaves)
        self._run()

    def _run(self) -> None:
        given: list[tuple[Any, ...]] = []

        def enter(model: OnnxModule, call: Any, *args: Any) -> Any:
            given.append(args)
            return call(*args)

        def record(model: OnnxModule, forward: Any, *args: Any) -> Any:
            passed, results = given.pop() if given else args, forward(*args)
            self.calls.append(Call(model, passed, copied(as_outputs(model, results))))
            return results

        with (
            eagerly(),
            replacing(self.models, "_call_impl", enter),
            replacing(self.models, "forward", record),
        ):
            self.results = self.call(self.passed)

    def call(self, leaves: list[Any]) -> Any:
        args, kwargs = pytree.tree_unflatten(leaves, self.spec)
        return self.module(*args, **kwargs)


def is_data(value: Any) -> bool:
    """Whether an argument becomes an input of the file. Numbers and the like are settings."""
    return isinstance(value, Tensor | np.ndarray | list | dict)
