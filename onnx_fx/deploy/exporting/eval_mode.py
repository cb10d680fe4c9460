"""Have a module in eval mode for a while, and leave it as it was."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import fx, nn
from torch.fx.operator_schemas import normalize_function

from onnx_fx.errors import UnsupportedError
from onnx_fx.runtime.module import OnnxModule


def _refuse_recorded_training(module: nn.Module) -> None:
    """A module from `torch.export` stays in the mode that it was traced in."""
    for child in module.modules():
        for node in child.graph.nodes if isinstance(child, fx.GraphModule) else ():
            name = str(node.target)
            if name.startswith("aten.") and ("dropout" in name or "batch_norm" in name):
                call = normalize_function(
                    node.target, node.args, node.kwargs, normalize_to_only_use_kwargs=True
                )
                if call and (call.kwargs.get("train") or call.kwargs.get("training")):
                    raise UnsupportedError(
                        f"cannot export the module: torch.export recorded {name} in training mode; "
                        "call eval() on the model before torch.export.export"
                    )


def _may_change_buffers(module: nn.Module) -> bool:
    """In eval mode, torch's layers and ours do not. Our buffers may be as large as weights."""
    is_known = type(module).__module__.startswith(("onnx_fx.", "torch.nn."))
    return not is_known and not isinstance(module, OnnxModule)


@contextmanager
def in_eval_mode(module: nn.Module) -> Iterator[None]:
    """Afterwards the module has its modes back, and any buffers that calls have changed."""
    modes = {child: child.training for child in module.modules()}
    buffers = [
        (child, name, buffer, buffer.clone())
        for child in filter(_may_change_buffers, modes)
        for name, buffer in child.named_buffers(recurse=False)
    ]
    try:
        try:
            module.eval()
        except NotImplementedError:
            _refuse_recorded_training(module)
            for child in modes:
                child.training = False
        yield
    finally:
        for child, mode in modes.items():
            child.training = mode
        for child, name, buffer, before in buffers:
            if not torch.equal(buffer, before):
                buffer.data = before
            setattr(child, name, buffer)
