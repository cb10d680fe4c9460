"""Fourier transforms, and the windows and filter banks that go with them.

A complex tensor has a last axis of size 2, and a real one a last axis of size 1.
"""

import math

import torch
from torch import Tensor

from onnx_fx.ops.guards import guard_or_false
from onnx_fx.ops.precision import at_least_float32
from onnx_fx.ops.registry import ignores, op


def _spectrum_shape(
    input: Tensor, length: int | None, axis: int, inverse: bool, onesided: bool
) -> list[int]:
    shape = list(input.shape)
    if inverse and onesided:
        shape[axis], shape[-1] = 2 * (shape[axis] - 1) if length is None else length, 1
    else:
        size = shape[axis] if length is None else length
        shape[axis], shape[-1] = size // 2 + 1 if onesided else size, 2
    return shape


@op("DFT", since=20)
def dft(
    input: Tensor,
    dft_length: int | None = None,
    axis: int = -2,
    inverse: bool = False,
    onesided: bool = False,
) -> Tensor:
    if axis < -input.dim() or axis == -1 or axis >= input.dim() - 1:
        raise ValueError(f"axis {axis} is no signal axis of a tensor of rank {input.dim()}")
    axis = axis % input.dim()
    wide = at_least_float32(input)
    is_real = input.size(-1) == 1
    if guard_or_false(input.numel() == 0):  # which torch's transforms refuse
        return input.new_zeros(_spectrum_shape(input, dft_length, axis, inverse, onesided))
    signal = wide.squeeze(-1) if is_real else torch.complex(wide[..., 0], wide[..., 1])
    if inverse and onesided:
        return torch.fft.irfft(signal, dft_length, axis).unsqueeze(-1).to(input.dtype)
    if inverse:
        spectrum = torch.fft.ifft(signal, dft_length, axis).resolve_conj()
    elif onesided and is_real:
        spectrum = torch.fft.rfft(signal, dft_length, axis)
    else:
        spectrum = torch.fft.fft(signal, dft_length, axis)
        if onesided:
            spectrum = spectrum.narrow(axis, 0, spectrum.size(axis) // 2 + 1)
    return torch.view_as_real(spectrum).to(input.dtype)


@op("DFT", since=17)
def old_dft(
    input: Tensor,
    dft_length: int | None = None,
    axis: int = 1,
    inverse: bool = False,
    onesided: bool = False,
) -> Tensor:
    return dft(input, dft_length, axis, inverse, onesided)


@op("STFT", since=17)
def stft(
    signal: Tensor,
    frame_step: int,
    window: Tensor | None = None,
    frame_length: int | None = None,
    onesided: bool = True,
) -> Tensor:
    if signal.dim() == 2:  # torch's exporter leaves out the last axis of a real signal
        signal = signal.unsqueeze(-1)
    if frame_length is None:
        frame_length = signal.size(1) if window is None else window.size(0)
    # In float32 the faint bins of a steady signal cancel to exactly 0, and the phase that exporters
    # compute from them, atan(0 / 0), is NaN. Apple's GPUs have no float64.
    wide = signal.float() if signal.is_mps else signal.double()
    frames = wide.unfold(1, frame_length, frame_step)
    if window is not None:
        frames = frames * window
    return dft(frames.transpose(2, 3), None, 2, False, onesided).to(signal.dtype)


def _cosine_window(
    size: int, terms: list[float], periodic: bool, dtype: torch.dtype, device: torch.device
) -> Tensor:
    work = dtype if dtype == torch.float64 else torch.float32
    angles = torch.arange(size, dtype=work, device=device) * (2 * math.pi)
    angles = angles / (size if periodic else size - 1)
    return (terms[0] - terms[1] * angles.cos() + terms[2] * (2 * angles).cos()).to(dtype)


@op("HannWindow", since=17)
@ignores("output_datatype")
def hann_window(
    size: int, output_dtype: torch.dtype, device: torch.device, periodic: bool = True
) -> Tensor:
    return _cosine_window(size, [0.5, 0.5, 0.0], periodic, output_dtype, device)


@op("HammingWindow", since=17)
@ignores("output_datatype")
def old_hamming_window(
    size: int, output_dtype: torch.dtype, device: torch.device, periodic: bool = True
) -> Tensor:
    return _cosine_window(size, [25 / 46, 21 / 46, 0.0], periodic, output_dtype, device)


@op("HammingWindow", since=29)
@ignores("output_datatype")
def hamming_window(
    size: int,
    output_dtype: torch.dtype,
    device: torch.device,
    alpha: float = 0.54,
    beta: float = 0.46,
    periodic: bool = True,
) -> Tensor:
    return _cosine_window(size, [alpha, beta, 0.0], periodic, output_dtype, device)


@op("BlackmanWindow", since=17)
@ignores("output_datatype")
def blackman_window(
    size: int, output_dtype: torch.dtype, device: torch.device, periodic: bool = True
) -> Tensor:
    return _cosine_window(size, [0.42, 0.5, 0.08], periodic, output_dtype, device)


@op("MelWeightMatrix", since=17)
@ignores("output_datatype")
def mel_weight_matrix(
    num_mel_bins: int,
    dft_length: int,
    sample_rate: int,
    lower_edge_hertz: Tensor,
    upper_edge_hertz: Tensor,
    output_dtype: torch.dtype,
) -> Tensor:
    """Triangular filters whose corners are rounded down to whole bins of the spectrum."""
    device = lower_edge_hertz.device
    low = 2595 * (1 + lower_edge_hertz.double() / 700).log10()
    high = 2595 * (1 + upper_edge_hertz.double() / 700).log10()
    mels = low + torch.arange(num_mel_bins + 2, device=device) * ((high - low) / (num_mel_bins + 2))
    corners = ((dft_length + 1) * 700 * (10 ** (mels / 2595) - 1) / sample_rate).floor()
    left, centre, right = corners[:-2], corners[1:-1], corners[2:]
    bins = torch.arange(dft_length // 2 + 1, device=device).unsqueeze(1)
    slope = torch.where(
        bins < centre, (bins - left) / (centre - left), (right - bins) / (right - centre)
    )
    return slope.clamp(min=0).masked_fill(bins == centre, 1).to(output_dtype)
