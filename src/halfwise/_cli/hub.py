"""`--hf`: a Transformers model, cast as its loader casts it, and inputs for it. No remote code is run."""

import contextlib
import functools
import importlib
import inspect
import itertools
import math
import os
from collections.abc import Iterator
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from .factory import UsageError

_TEXT = "Half precision is fast, but its faults are often found late, on someone else's machine."
_AUDIO_INPUTS = ("input_features", "input_values")
_DECODER_TOKENS = 8

Inputs = dict[str, list[str] | None]  # the values of --text, --image and --audio, by the option's name


def load(name: str, given: Inputs, plain_cast: bool) -> dict[str, Any]:
    """The arguments for `check`."""
    for path in (*(given["image"] or ()), *(given["audio"] or ())):
        if not os.path.isfile(path):
            raise UsageError(f"there is no file {path}; give its path from the current folder")
    if not os.path.isdir(name) and (os.path.exists(name) or os.path.isabs(name) or name.startswith(".")):
        raise UsageError(
            f"there is no folder {name}; give the one that holds config.json, or a name on the hub"
        )
    os.environ["USE_HUB_KERNELS"] = "0"  # they are remote code too
    source = _Source(_import("transformers", "--hf needs Transformers: pip install transformers"), name)
    model = source.model(torch.float32)
    inputs = _inputs(source, model, given)
    if not plain_cast:
        _cast_as_loaded(model, source)
    return {"target": model, "inputs": inputs}


def _import(name: str, advice: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise UsageError(advice) from None


class _Source:
    def __init__(self, transformers: Any, name: str) -> None:
        self._transformers, self.name = transformers, name

    @contextlib.contextmanager
    def _loading(self, what: str, advice: str) -> Iterator[None]:
        logging = self._transformers.utils.logging
        had_bars = logging.is_progress_bar_enabled()
        logging.disable_progress_bar()
        try:
            yield
        except UsageError:
            raise
        except Exception as error:
            text = " ".join(str(error).split())
            if "trust_remote_code" in text:
                raise UsageError(
                    f"{self.name} needs code of its own, which --hf never runs; "
                    "if you trust it, load it in a factory"
                ) from None
            reason = text.split(". ")[0].rstrip(".")[:200] or type(error).__name__
            advice = "install what it needs" if isinstance(error, ImportError) else advice
            raise UsageError(f"cannot load the {what} of {self.name} ({reason}); {advice}") from None
        finally:
            if had_bars:
                logging.enable_progress_bar()

    def part(self, auto_class: str, what: str) -> Any:
        with self._loading(what, "save one beside the model, or make the inputs in a factory"):
            return getattr(self._transformers, auto_class).from_pretrained(self.name, trust_remote_code=False)

    def model(self, dtype: torch.dtype) -> Any:
        transformers = self._transformers
        with self._loading(
            "configuration", "check the name, the network, and `hf auth login` if it is gated"
        ):
            config = transformers.AutoConfig.from_pretrained(self.name, trust_remote_code=False)
        if getattr(config, "quantization_config", None):
            raise UsageError(f"{self.name} is quantized; check the model that it was made from")
        _forget_kernels(config)
        named = getattr(transformers, next(iter(config.architectures or ()), ""), None)
        is_model = isinstance(named, type) and issubclass(named, transformers.PreTrainedModel)
        loader: Any = named if is_model else transformers.AutoModel
        with self._loading("weights", "check that they are there, and whole"):
            return loader.from_pretrained(self.name, config=config, dtype=dtype, trust_remote_code=False)


def _forget_kernels(config: Any) -> None:
    """Clear any repository of kernels that a configuration names. The loader would fetch and import it."""
    for name, value in list(vars(config).items()):
        if name.endswith(("_implementation", "_implementation_internal")) and value not in ("eager", "sdpa"):
            vars(config)[name] = None
        elif hasattr(value, "to_diff_dict"):
            _forget_kernels(value)


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    named = (model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False))
    return dict(itertools.chain(*named))


def _cast_as_loaded(model: nn.Module, source: _Source) -> None:
    """Make `half` and `bfloat16`, by which `check` casts, spare what `from_pretrained` keeps in float32."""
    stock = type(model)

    @functools.cache
    def spared(dtype: torch.dtype) -> list[str]:
        with torch.random.fork_rng([]):
            loaded = source.model(dtype)
        return [name for name, tensor in _tensors(loaded).items() if tensor.dtype is torch.float32]

    def cast(self: nn.Module, dtype: torch.dtype) -> nn.Module:
        before = {name: tensor.data for name, tensor in _tensors(self).items()}
        (nn.Module.half if dtype is torch.float16 else nn.Module.bfloat16)(self)
        after = _tensors(self)
        for name in after.keys() & spared(dtype):
            after[name].data = before[name]
        return self

    # Transformers looks some things up by a class's name and module.
    members = {
        "half": functools.partialmethod(cast, torch.float16),
        "bfloat16": functools.partialmethod(cast, torch.bfloat16),
        "__module__": stock.__module__,
    }
    model.__class__ = type(stock.__name__, (stock,), members)


def _inputs(source: _Source, model: Any, given: Inputs) -> list[dict[str, Any]]:
    accepted, config, main = inspect.signature(model.forward).parameters, model.config, model.main_input_name
    # A model that compares texts with images needs both. One that writes about images can do without.
    pairs = hasattr(config, "vision_config") and hasattr(config, "text_config") and not model.can_generate()
    decodes = config.is_encoder_decoder and "decoder_input_ids" in accepted
    needs = {"text": main == "input_ids" or pairs, "image": main == "pixel_values" or pairs}
    needs["audio"] = main in _AUDIO_INPUTS
    if not any(needs.values()):
        raise UsageError(f"{source.name} takes {main}, which --hf cannot make; make them in a factory")
    for kind, values in given.items():
        if values and not (needs[kind] or (kind == "text" and decodes)):
            wanted = " and ".join(f"--{each}" for each in needs if needs[each])
            raise UsageError(f"--{kind} is of no use for {source.name}; give {wanted}")

    columns: list[list[dict[str, Any]]] = []
    if needs["text"] or decodes:
        columns.append(_texts(source, model, given["text"], needs["text"], decodes))
    if needs["image"]:
        images = read_images(given["image"])
        processor = source.part("AutoImageProcessor", "image processor")
        columns.append([dict(processor(images=image, return_tensors="pt")) for image in images])
    if needs["audio"]:
        extractor = source.part("AutoFeatureExtractor", "feature extractor")
        rate = extractor.sampling_rate
        sounds = read_sounds(given["audio"], rate)
        columns.append([dict(extractor(sound, sampling_rate=rate, return_tensors="pt")) for sound in sounds])
    calls = []
    for at in range(max(map(len, columns))):
        call: dict[str, Any] = {"use_cache": False}
        for column in columns:
            call |= column[at % len(column)]
        calls.append({key: value for key, value in call.items() if key in accepted})
    return calls


def _texts(
    source: _Source, model: Any, texts: list[str] | None, encodes: bool, decodes: bool
) -> list[dict[str, Any]]:
    """The model's arguments for each text. A decoder gets its start token, then the text's first tokens."""
    tokenizer = source.part("AutoTokenizer", "tokenizer")
    if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:  # without its files, a tokenizer is empty
        raise UsageError(f"{source.name} has no tokenizer; save one beside the model, or use a factory")
    config = getattr(model.config, "text_config", None) or model.config
    longest = min(tokenizer.model_max_length, getattr(config, "max_position_embeddings", None) or 1 << 20)
    calls = []
    for text in texts or [_TEXT]:
        call = dict(tokenizer(text, return_tensors="pt", truncation=True, max_length=longest))
        if not (ids := call["input_ids"]).numel():
            raise UsageError(f"--text {text!r} has no tokens; give some words")
        call = call if encodes else {}
        if decodes:
            start = getattr(model.config, "decoder_start_token_id", None) or 0
            call["decoder_input_ids"] = torch.cat([ids.new_full((1, 1), start), ids[:, :_DECODER_TOKENS]], 1)
        calls.append(call)
    return calls


def read_images(paths: list[str] | None) -> list[Any]:
    """The images in these files, or else one that is made up."""
    pillow = _import("PIL.Image", "an image model needs Pillow: pip install pillow")
    if not paths:  # smooth patches of colour, which are nearer to a photograph than noise is
        patches = numpy.random.default_rng(0).integers(0, 256, (12, 12, 3), numpy.uint8)
        return [pillow.fromarray(patches).resize((256, 256), pillow.Resampling.BICUBIC)]
    found = []
    for path in paths:
        try:
            with pillow.open(path) as image:
                found.append(image.convert("RGB"))
        except OSError as error:
            raise UsageError(f"cannot read {path} as an image ({error}); give a PNG or a JPEG") from None
    return found


def read_sounds(paths: list[str] | None, rate: int) -> list[Any]:
    """The sounds in these files, or else one that is made up: mono, at `rate` Hz, between -1 and 1."""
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
        raise UsageError(f"cannot read {path} as a sound ({error}); convert it to WAV") from None
    if not len(samples):
        raise UsageError(f"{path} has no samples; give a longer sound")
    if samples.dtype.kind in "iu":
        middle = 2.0 ** (8 * samples.itemsize - 1)
        samples = samples / middle - (samples.dtype.kind == "u")
    mono = samples.reshape(len(samples), -1).mean(1)
    return signal.resample_poly(mono, rate, own_rate).astype(numpy.float32)
