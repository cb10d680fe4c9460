"""Transcribe a WAV file with Whisper in ONNX, through transformers' pipeline.

MODEL is a hub repository or a folder, such as the one that this command writes:
optimum-cli export onnx -m openai/whisper-tiny --task automatic-speech-recognition-with-past MODEL
"""

import argparse
import wave

import numpy as np
from transformers import AutoTokenizer, WhisperFeatureExtractor, pipeline

import onnx_fx

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", metavar="MODEL")
parser.add_argument("audio", help="a WAV file of 16-bit samples")
options = parser.parse_args()

with wave.open(options.audio) as file:
    if file.getsampwidth() != 2:
        parser.error(f"{options.audio} has samples of {8 * file.getsampwidth()} bits, not 16")
    samples = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 2**15
    samples, rate = samples.reshape(-1, file.getnchannels()).mean(1), file.getframerate()
# Resample to 16 kHz by cutting or padding the spectrum.
count = len(samples) * 16000 // rate
samples = np.fft.irfft(np.fft.rfft(samples, norm="forward"), count, norm="forward")

model = onnx_fx.from_pretrained(options.model)
bands = getattr(model.config, "num_mel_bins", 80)
transcriber = pipeline(
    "automatic-speech-recognition",
    model,
    tokenizer=AutoTokenizer.from_pretrained(options.model),
    feature_extractor=WhisperFeatureExtractor(bands),
)
for chunk in transcriber(samples.astype(np.float32), return_timestamps=True)["chunks"]:
    print(f"{chunk['timestamp'][0]:6.1f} s {chunk['text']}")
