"""Torch's own exporters keep loops and branches, or raise."""

import onnx
import pytest
import torch
from torch.fx.experimental import _config as shape_config

import onnx_fx
from tests.support.cases import assert_same, to_torch
from tests.support.exporting import check_file, dynamic_shapes, model_and_inputs, op_types
from tests.support.models import run_module

CHOSEN = [
    "bench/viterbi",
    "corners/if_condition_comes_from_a_dynamic_shape",
    "corners/loop_early_exit_keeps_last_scan_row",
    "corners/loop_zero_trips_keeps_scan_shape_and_dtype",
    "reported/if_branches_hold_own_weights",
    "reported/loop_with_if_passing_state_through",
]


def program_of(module, inputs, strict=False):
    args = tuple(to_torch(inputs))
    with shape_config.patch(backed_size_oblivious=True):  # the examples have sizes of 1
        return torch.export.export(
            module, args, dynamic_shapes=dynamic_shapes(module, args), strict=strict
        )


def check_program(case, strict):
    module, input_sets = model_and_inputs(case)
    program = program_of(module, input_sets[0], strict)
    assert "ops.onnx_fx" not in program.graph_module.print_readable(print_output=False)
    run = program.module()
    for inputs in input_sets:
        assert_same(run_module(run, inputs), run_module(module, inputs), atol=1e-3)


def onnx_export(module, inputs, path):
    args = tuple(to_torch(inputs))
    shapes = dynamic_shapes(module, args)
    torch.onnx.export(module, args, path, dynamic_shapes=shapes, verbose=False)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("case", CHOSEN)
def test_program_serves_other_inputs(case, strict):
    check_program(case, strict)


def test_torch_onnx_export_keeps_the_loop(tmp_path):
    module, inputs = model_and_inputs("exported/torchscript_lstm_cell_loop")
    onnx_export(module, inputs[0], tmp_path / "loop.onnx")
    assert op_types(onnx.load(tmp_path / "loop.onnx")) & {"Loop", "Scan"}
    check_file(tmp_path / "loop.onnx", module, inputs)


def test_growing_state_is_refused():
    module, inputs = model_and_inputs("reported/loop_carried_tensor_grows")
    with pytest.raises(onnx_fx.UnsupportedError, match="change shape"):
        program_of(module, inputs[0])


def test_branch_that_cannot_be_kept_is_guarded_or_refused(tmp_path):
    module, inputs = model_and_inputs("reported/if_branches_differ_in_rank")
    with pytest.raises(AssertionError, match="Guard failed"):
        run_module(program_of(module, inputs[0]).module(), inputs[1])
    with pytest.raises(torch.onnx.OnnxExporterError, match="use onnx_fx.export"):
        onnx_export(module, inputs[0], tmp_path / "branch.onnx")


def test_gradients_through_an_exported_loop_raise():
    module, inputs = model_and_inputs("exported/torchscript_lstm_cell_loop")
    outputs = program_of(module, inputs[0]).module()(*to_torch(inputs[0]))
    with pytest.raises(RuntimeError, match="not implemented"):
        sum(y.sum() for y in outputs).backward()


@pytest.mark.slow
def test_aot_inductor_package_of_a_loop(tmp_path):
    module, input_sets = model_and_inputs("exported/torchscript_lstm_cell_loop")
    with torch.no_grad():
        program = program_of(module, input_sets[0])
        package = torch._inductor.aoti_compile_and_package(
            program, package_path=str(tmp_path / "loop.pt2")
        )
    run = torch._inductor.aoti_load_package(package)
    for inputs in input_sets:
        assert_same(list(run(*to_torch(inputs))), run_module(module, inputs))
