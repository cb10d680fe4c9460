"""Generation models in ONNX as `transformers` models.

`folder` finds the files, `edits` adapts each graph to decoding, `decoder` calls it with a `cache`,
`sharing` joins the weights of several files, and `assembling` picks the class for transformers.
"""

import importlib.util
import os
from typing import TYPE_CHECKING

from onnx_fx.errors import UnsupportedError

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def from_pretrained(
    name_or_folder: str | os.PathLike[str], *, file_name: str | None = None
) -> "PreTrainedModel":
    """Load a text or speech generation model in ONNX as a `transformers` model, in eval mode.

    Args:
        name_or_folder: A folder or a hub repository, as optimum or onnxruntime-genai writes it.
        file_name: The decoder's file, where there are several, such as `"model_q4.onnx"`.

    Raises:
        InputError: The folder or the file is not there, or `file_name` is needed to choose.
        UnsupportedError: The files have inputs whose role is not known. All of them are named.
    """
    if importlib.util.find_spec("transformers") is None:
        raise UnsupportedError(
            "from_pretrained needs transformers: pip install 'onnx-fx[transformers]'"
        )
    # Importing transformers takes seconds.
    from onnx_fx.pretrained.assembling import assemble
    from onnx_fx.pretrained.folder import find

    return assemble(find(name_or_folder, file_name))
