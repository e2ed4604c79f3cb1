"""Take a spectrogram and solve a least-squares problem in bfloat16. Stock PyTorch refuses both."""

import math

import torch

import halfwise as hw

RATE, WINDOW = 8000, 400

hw.enable()
torch.manual_seed(0)

# Two noisy tones. The angles are float32, since bfloat16 cannot count 8,000 samples.
angles = 2 * math.pi * torch.arange(RATE) / RATE
signal = (0.8 * (440 * angles).sin() + 0.3 * (1200 * angles).sin() + 0.1 * torch.randn(RATE)).bfloat16()

window = torch.signal.windows.hann(WINDOW, sym=False, dtype=torch.bfloat16)
spectrogram = torch.stft(signal, WINDOW, window=window, return_complex=True)  # complex64
power = spectrogram.abs().mean(1)
is_peak = power == torch.max_pool1d(power[None], 5, 1, 2)[0]
pitches = (power * is_peak).topk(2).indices * RATE // WINDOW

tones = (angles[:, None] * pitches).sin().bfloat16()
amplitudes = torch.linalg.lstsq(tones, signal).solution  # bfloat16
for pitch, amplitude in zip(pitches, amplitudes, strict=True):
    print(f"{pitch} Hz, amplitude {amplitude:.2f}")
