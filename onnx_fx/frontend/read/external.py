"""Tensors whose data is in other files: checked at load, and read only when asked for."""

import os
from collections.abc import Callable, Iterator, MutableMapping
from pathlib import Path

import onnx_ir as ir

from onnx_fx.common import graphs
from onnx_fx.errors import ModelError

Attributes = MutableMapping[str, ir.Attr]

GIT_LFS = b"version https://git-lfs"
GIT_LFS_ADVICE = "it is a Git LFS pointer; fetch the real file with `git lfs pull`"
# A mapping keeps a file descriptor, and later stages hold on to many small arrays.
_MAX_COPIED_BYTES = 2**20


def _holders(model: ir.Model) -> Iterator[tuple[ir.Graph, list[Attributes]]]:
    """Each graph, with the attributes of its nodes, and a function's with its defaults."""
    for function in model.functions.values():
        yield function.graph, [function.attributes]
    for root in [model.graph, *(function.graph for function in model.functions.values())]:
        for graph in graphs.all_graphs(root):
            yield graph, [node.attributes for node in graph]


def _holds_tensor(attribute: ir.Attr) -> bool:
    return attribute.type == ir.AttributeType.TENSOR and attribute.value is not None


def stored_tensors(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    """The tensors of all initializers and attributes, in bodies and functions too."""
    for graph, tables in _holders(model):
        values = graph.initializers.values()
        yield from (value.const_value for value in values if value.const_value is not None)
        yield from (a.value for table in tables for a in table.values() if _holds_tensor(a))


def replace_tensors(
    model: ir.Model, change: Callable[[ir.TensorProtocol], ir.TensorProtocol]
) -> None:
    for graph, tables in _holders(model):
        for value in graph.initializers.values():
            if value.const_value is not None:
                value.const_value = change(value.const_value)
        for table in tables:
            for name, old in list(table.items()):
                if _holds_tensor(old) and (new := change(old.value)) is not old.value:
                    table[name] = ir.AttrTensor(name, new, old.doc_string)


def _resolved(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve raises on a loop of links


def _locate(location: str, model_path: Path | None) -> Path:
    if model_path is None:
        raise ModelError("only a model that is loaded by its path can find that file")
    if "\0" in location or Path(location).is_absolute():
        raise ModelError("that is not a path relative to the model's folder")
    # The Hugging Face cache links the model and its data into one folder of blobs.
    folders = _resolved(model_path.parent), _resolved(model_path).parent
    for folder in folders:
        path = _resolved(folder / location)
        if not any(map(path.is_relative_to, folders)):
            raise ModelError("that leads outside the model's folder; put the file itself there")
        if os.path.isfile(path):
            return path
    raise ModelError(f"that file is missing; put it in {str(model_path.parent)!r}")


def _check_extent(tensor: ir.ExternalTensor, path: Path) -> None:
    try:
        with path.open("rb") as file:
            head, size = file.read(len(GIT_LFS)), os.fstat(file.fileno()).st_size
    except OSError as error:
        raise ModelError(f"that file cannot be read: {error}") from error
    if head == GIT_LFS:
        raise ModelError(GIT_LFS_ADVICE)
    if tensor.length and tensor.length != tensor.nbytes:
        raise ModelError(f"its length is {tensor.length} bytes and its shape needs {tensor.nbytes}")
    if (end := (tensor.offset or 0) + tensor.nbytes) > size:
        raise ModelError(f"that file has {size} bytes and needs {end}; it may be cut short")


def _checked(tensor: ir.ExternalTensor, home: Callable[[str], Path | None]) -> ir.TensorProtocol:
    location = os.fspath(tensor.location)
    try:
        path = _locate(location, home(location))
        _check_extent(tensor, path)
    except ModelError as error:
        raise ModelError(
            f"the tensor {tensor.name!r} has external data in {location!r}, but {error}"
        ) from error.__cause__

    def read() -> ir.TensorProtocol:
        # Mapped anew for each reader, so that the pages leave memory with the reader's array.
        mapped = ir.ExternalTensor(
            path, tensor.offset, tensor.nbytes, tensor.dtype, shape=tensor.shape, name=""
        )
        if tensor.nbytes > _MAX_COPIED_BYTES:
            return mapped
        return ir.Tensor(mapped.numpy().copy(), tensor.dtype)

    return ir.LazyTensor(
        read, tensor.dtype, tensor.shape, name=tensor.name, doc_string=tensor.doc_string
    )


def attach_external_data(model: ir.Model, home: Callable[[str], Path | None]) -> None:
    """Replace each reference to external data with a tensor that can read it."""
    replace_tensors(model, lambda t: _checked(t, home) if isinstance(t, ir.ExternalTensor) else t)
