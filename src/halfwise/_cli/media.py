"""Images and sounds for `--hf`: from the user's files, or else made up."""

import importlib
import math
from typing import Any

import numpy

from .factory import WrongCall


def images(paths: list[str] | None) -> list[Any]:
    try:
        pillow = importlib.import_module("PIL.Image")
    except ImportError:
        raise WrongCall("an image model needs Pillow: pip install pillow") from None
    if not paths:  # smooth patches of colour, which are nearer to a photograph than noise is
        patches = numpy.random.default_rng(0).integers(0, 256, (12, 12, 3), numpy.uint8)
        return [pillow.fromarray(patches).resize((256, 256), pillow.Resampling.BICUBIC)]
    found = []
    for path in paths:
        try:
            with pillow.open(path) as image:
                found.append(image.convert("RGB"))
        except OSError as error:
            raise WrongCall(f"cannot read {path} as an image ({error}); give a PNG or a JPEG") from None
    return found


def sounds(paths: list[str] | None, rate: int) -> list[Any]:
    """One channel each, at `rate` samples a second, between -1 and 1."""
    return [_read_wave(path, rate) for path in paths] if paths else [_vowels(rate)]


def _vowels(rate: int) -> Any:
    """Two seconds of a gliding pitch and its harmonics, in syllables, over faint noise."""
    time = numpy.arange(2 * rate) / rate
    phase = 2 * math.pi * numpy.cumsum(140 + 30 * numpy.sin(2 * math.pi * time)) / rate
    voice = sum(numpy.sin(harmonic * phase) / harmonic for harmonic in range(1, 20))
    noise = numpy.random.default_rng(0).standard_normal(len(time))
    return (0.1 * voice * numpy.sin(3 * math.pi * time) ** 2 + 0.002 * noise).astype(numpy.float32)


def _read_wave(path: str, rate: int) -> Any:
    from scipy import signal
    from scipy.io import wavfile

    try:
        own_rate, samples = wavfile.read(path)
    except Exception as error:  # a cut file raises whatever the parser trips on
        raise WrongCall(f"cannot read {path} as a sound ({error}); convert it to WAV") from None
    if not len(samples):
        raise WrongCall(f"{path} has no samples; give a longer sound")
    if samples.dtype.kind in "iu":
        middle = 2.0 ** (8 * samples.itemsize - 1)
        samples = samples / middle - (samples.dtype.kind == "u")
    mono = samples.reshape(len(samples), -1).mean(1)
    return signal.resample_poly(mono, rate, own_rate).astype(numpy.float32)
