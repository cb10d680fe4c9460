"""The route for heavy steps, and for operators that kernels lack: inductor compiles one step."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from torch import Tensor, fx

from onnx_fx._torch.inductor import compiled_step, is_limit_of_dynamo
from onnx_fx.compiler.eager import plan_that_applies
from onnx_fx.compiler.first_steps import compare
from onnx_fx.compiler.regions import autocast_type
from onnx_fx.compiler.routes import suspecting
from onnx_fx.compiler.step_graphs import NoGraph, StepGraphs, has_graphs
from onnx_fx.fallbacks import Refused, first_line
from onnx_fx.loops.hoisting.schedule import Hoist
from onnx_fx.loops.operands import FlatLayer, Packed
from onnx_fx.loops.reference import Outcome, Runner, Step, results_of, run_steps, steps_of
from onnx_fx.loops.spec import LoopCall, Values

_BACKEND: ContextVar[str | None] = ContextVar("backend", default=None)


@contextmanager
def only_tracing() -> Iterator[None]:
    """A context in which steps are traced but not compiled, which shows the route in less time."""
    token = _BACKEND.set("eager")
    try:
        yield
    finally:
        _BACKEND.reset(token)


class CompiledSteps:
    """Compiles one step of a pure loop with inductor, and repeats it."""

    def __init__(self, body: fx.GraphModule, is_random: bool) -> None:
        self._body, self._is_random = body, is_random
        self._compared: set[Step] = set()
        self._steps: dict[Any, Step] = {}
        self._graphs: dict[Step, StepGraphs] = {}
        self._refusal = ""

    def _step_of(self, module: fx.GraphModule) -> Step:
        key = module, _BACKEND.get()
        if key not in self._steps:
            if (step := compiled_step(module.forward, key[1])) is None:
                raise Refused("this release of torch lacks what it needs")
            self._steps[key] = step
        return self._steps[key]

    def _runner_of(
        self, in_graphs: bool, flat: dict[int, FlatLayer], module: fx.GraphModule
    ) -> Runner:
        step = self._step_of(module)
        if in_graphs and step not in self._graphs:
            self._graphs[step] = StepGraphs(self._body, module, step)
        return (
            partial(self._graphs[step].run, flat)
            if in_graphs
            else partial(self._repeat, module, step)
        )

    def _repeat(
        self,
        module: fx.GraphModule,
        step: Step,
        steps: range,
        state: Values,
        scanned: Values,
        captured: Values,
    ) -> Outcome:
        """On a GPU, the first step of the first call is compared with the step as written."""
        if step not in self._compared and not self._is_random and has_graphs((state, scanned)):
            given = [*state, *(rows[0] for rows in scanned)]

            def first(run: Step, tensors: Sequence[Tensor]) -> list[Tensor]:
                own = [x.clone() for x in tensors]  # a step may write into its state
                return [x.detach() for x in Packed(run(steps.start, *own, *captured)).tensors]

            compare(
                first(step, given),
                given,
                partial(first, module.forward),
                bool(autocast_type(given)),
            )
            self._compared.add(step)
        return run_steps(step, steps, state, scanned, captured)

    def _outcome(self, call: LoopCall, steps: range, in_graphs: bool) -> Outcome:
        flat = {id(x.module): x for x in call.captured if isinstance(x, FlatLayer)}
        layers = tuple(x.module if isinstance(x, FlatLayer) else x for x in call.captured)
        call, runner_of = call._replace(captured=layers), partial(self._runner_of, in_graphs, flat)
        try:
            plan = plan_that_applies(self._body, call)
            return plan.run_at(Hoist.INVARIANTS, call, steps.stop, runner_of)
        except NoGraph:
            raise
        except Refused:
            return runner_of(self._body)(steps, call.state, call.scanned, call.captured)

    def run(self, call: LoopCall, stacks_sequences: bool, in_graphs: bool = False) -> Values:
        if self._refusal:
            raise Refused(self._refusal)
        if not all(isinstance(value, Tensor) for value in call.state):
            raise Refused("it carries a sequence, an optional or strings")
        if not all(isinstance(rows, Tensor) for rows in call.scanned):
            raise Refused("it maps over elements that differ in shape")
        if not (steps := steps_of(call)):
            raise Refused("it makes no steps")
        with suspecting():
            try:
                outcome = self._outcome(call, steps, in_graphs)
            except Exception as error:
                if not is_limit_of_dynamo(error):
                    raise
                self._refusal = f"dynamo cannot keep the step in one graph: {first_line(error)}"
                raise Refused(self._refusal) from None
            return results_of(call, outcome, stacks_sequences)
