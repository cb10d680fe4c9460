"""Run models on a torch that lacks names: `python -m tests.portable.reduced_torch <mode> <names>`.

Each name is `module:attribute`. It checks the results, and prints the warnings.
"""

import pkgutil
import sys
import warnings

import numpy as np
import pytest
import torch

CASES = (
    "corners/category_mapper_strings_to_ids_with_default",  # which TorchScript refuses
    "exported/torchscript_crf_viterbi",
    "exported/torchscript_split_unbind",
    "reported/if_branches_hold_own_weights",
    "reported/split_to_sequence_picks_gates",
)
MODES = {
    "eager": lambda module: module,
    "scripted": torch.jit.script,
    "compiled": lambda module: torch.compile(module, backend="eager"),
}


def check_models(prepare, cases):
    import onnx_fx
    from tests.support.cases import assert_same, data_sets, model_path
    from tests.support.loop_models import floats
    from tests.support.models import node_model, run_module, run_onnxruntime

    for case in cases:
        inputs, expected = data_sets(case)[0]
        assert_same(run_module(prepare(onnx_fx.load(model_path(case))), inputs), expected)

    inputs = [floats(3, 2, 4), floats(1, 5, 4), floats(1, 5, 5), None, np.int32([3, 2])]
    model, feeds = node_model("RNN", inputs, 14, constant=(1, 2), hidden_size=5)
    module = onnx_fx.load(model)
    assert_same(run_module(prepare(module), feeds), run_onnxruntime(model, feeds))
    with pytest.raises((RuntimeError, torch.jit.Error), match="sequence_lens must lie"):
        run_module(prepare(module), [inputs[0], np.int32([4, 2])])


def hide(module, name):
    """As if torch had renamed it: torch's own code still finds it, and no other does."""

    def get(_):
        if not sys._getframe(1).f_globals.get("__name__", "torch").startswith("torch"):
            raise AttributeError(name)
        return vars(module)[name]

    getattr(module, name)
    hidden = property(get, lambda _, value: vars(module).update({name: value}))
    module.__class__ = type("Module", (type(module),), {name: hidden})


def main(mode, *names):
    # Dynamo and TorchScript use most of these names themselves.
    remove = delattr if mode == "eager" else hide
    for module, attribute in (name.split(":") for name in names):
        remove(pkgutil.resolve_name(module), attribute)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        import onnx_fx  # noqa: F401

        assert not caught
        assert mode == "compiled" or "torch._dynamo" not in sys.modules
        check_models(MODES[mode], CASES[1:] if mode == "scripted" else CASES)
    print(*(w.message for w in caught if w.category is RuntimeWarning), sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
