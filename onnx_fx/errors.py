"""The errors that onnx_fx raises."""


class Error(Exception):
    """The base of every error that onnx_fx raises on purpose."""


class ModelError(Error):
    """The file is not a valid ONNX model."""


class UnsupportedError(Error):
    """The model is valid, but needs something that onnx_fx lacks."""


class InputError(Error):
    """The call does not fit the model."""
