"""Folders of ONNX files as `transformers` models.

`folder` finds the files, and `assembling` picks the class for transformers. For a model that
generates, `edits` adapts each graph to decoding, `decoder` calls it with a `cache`, and `sharing`
joins the weights of several files. Any other has a row in `tasks`, and `feeding` calls its graph.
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
    """Load a folder of ONNX files as a `transformers` model, in eval mode.

    It may generate text, embed, classify, answer questions, fill masks, detect objects or
    transcribe speech. The graph's inputs and outputs and the folder's config.json tell which.

    Args:
        name_or_folder: A folder or a hub repository, as optimum, transformers.js or
            onnxruntime-genai's builder writes it.
        file_name: The model's or the decoder's file, where there are several, such as
            `"model_q4.onnx"`.

    Raises:
        InputError: The folder or the file is not there, or `file_name` is needed to choose.
        UnsupportedError: The files fit no task. Inputs whose role is not known are named.
    """
    if importlib.util.find_spec("transformers") is None:
        raise UnsupportedError(
            "from_pretrained needs transformers: pip install 'onnx-fx[transformers]'"
        )
    # Importing transformers takes seconds.
    from onnx_fx.pretrained.assembling import assemble
    from onnx_fx.pretrained.folder import find

    return assemble(find(name_or_folder, file_name))
