"""`halfwise check`, in this process except where the process is the point."""

import json
import sys

import numpy
import pytest
from scipy.io import wavfile

import halfwise as hw
from halfwise._cli import main, media
from tests.fresh import run

FACTORIES = """
import sys, torch

def square(x):
    return x * x

def clean():
    print("chatter")
    return square, (torch.randn(4),)

def faulty():
    return square, {"x": torch.full((4,), 300.0)}

def trains():
    return {"target": torch.nn.Linear(16, 16), "args": torch.randn(4, 16), "modes": "bfloat16"}

def named():
    model = torch.nn.Sequential()
    model.add_module("[/bold]\\x1b[2J", torch.nn.Linear(4, 4))
    next(model.parameters()).data.fill_(1000)
    return model, (torch.full((1, 4), 300.0),), {}

def raises():
    raise KeyError("no such data")

def exits():
    sys.exit(0)

def interrupted():
    raise KeyboardInterrupt

def bare():
    return square

def misspelt():
    return {"target": square, "arg": 1}

def uncallable():
    return 3, ()

def broken():
    return (lambda x: x @ x), (torch.randn(2, 3),)
"""


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    (tmp_path / "cases.py").write_text(FACTORIES)
    (tmp_path / "own_package").mkdir()
    (tmp_path / "own_package" / "cases.py").write_text(FACTORIES)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setenv("USE_HUB_KERNELS", "0")

    def call(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main(["check", *map(str, arguments)])
        return stop.value.code, *capsys.readouterr()

    yield call
    for name in ("cases", "own_package", "own_package.cases"):
        sys.modules.pop(name, None)


def test_as_a_process(tmp_path):
    (tmp_path / "cases.py").write_text(FACTORIES)
    options = ("--modes", "float16", "--json", tmp_path / "r.json", "--html", tmp_path / "r.html")
    finished = run("-m", "halfwise", "check", tmp_path / "cases.py:faulty", *options, expect=1)
    report = hw.Report.from_json((tmp_path / "r.json").read_text())
    assert finished.stdout == f"{report}\n"
    assert "[3/3] float16" in finished.stderr
    assert report.errors[0].location == f"{tmp_path / 'cases.py'}:5"
    assert (tmp_path / "r.html").read_text(encoding="utf-8") == report.to_html()


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ("cases.py:clean", 0),
        ("own_package.cases:clean", 0),
        ("own_package.cases:faulty", 1),
        ("cases.py:faulty --modes bfloat16,tf32 --modes bf32", 0),
        ("cases.py:faulty --ignore overflow", 0),
        ("cases.py:faulty --ignore kind=overflow,mode=bfloat16", 1),
        ("cases.py:faulty --ignore kind=overflow,mode=float16", 0),
        ("cases.py:clean --loss-scale 1e6 --modes float16", 1),
        ("cases.py:clean --loss-scale 1e6 --modes float16 --no-backward", 0),
        ("cases.py:trains", 0),
        ("cases.py:trains --optimizer adamw --lr 2e-5", 1),
        ("cases.py:broken", 1),
    ],
)
def test_the_status(command, arguments, status):
    assert command(*arguments.split())[0] == status


def test_a_piped_report_is_alone_on_the_standard_output(command):
    _, out, err = command("cases.py:clean", "--json", "-", "--modes", "float16", "-q")
    assert json.loads(out)["ok"] is True
    assert err.startswith("chatter\nsquare against float64")


@pytest.mark.parametrize("terminal", [False, True])
def test_names_stay_text(command, monkeypatch, terminal):
    for name in ("TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.setenv(name, str(int(terminal)))
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "200")
    status, out, err = command("cases.py:named", "--modes", "float16")
    assert status == 1
    assert "in [/bold]\\x1b[2J" in out
    assert "/bold]\\x1b" in err
    assert "\x1b[2J" not in out + err
    assert ("\x1b" in err) == terminal


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "give one of"),
        ("cases.py:clean --hf x", "give one of"),
        ("cases.py", "as in cases.py:build"),
        ("absent.py:clean", "there is no file absent.py"),
        ("own_package.absent:clean", "there is no module 'own_package.absent'"),
        ("cases.py:absent", "its functions are square, clean"),
        ("cases.py:square", "without arguments"),
        ("cases.py:bare", "but returned function"),
        ("cases.py:misspelt", "the key 'arg'"),
        ("cases.py:uncallable", "target must be a function"),
        ("cases.py:exits", "called sys.exit(0)"),
        ("cases.py:clean --modes fp16", "the modes are"),
        ("cases.py:clean --ignore colour=red", "maps some of kind"),
        ("cases.py:clean --frobnicate", "unrecognized arguments"),
        ("cases.py:clean --text hello", "go with --hf"),
        ("cases.py:clean --lr 1", "needs --optimizer"),
        ("cases.py:clean --optimizer Eve", "choose from"),
        ("cases.py:clean --html absent/r.html", "make it first"),
        ("cases.py:clean --html own_package", "is a folder"),
        ("cases.py:clean --html cases.py", "would overwrite"),
        ("cases.py:clean --html ./r.json", "the same file"),
        ("--hf ./absent", "there is no folder"),
        ("--hf own_package", "cannot load the configuration"),
        ("--hf own_package --image absent.png", "there is no file absent.png"),
    ],
)
def test_a_wrong_call_gets_one_line(command, tmp_path, arguments, words):
    (tmp_path / "r.json").write_text("earlier")
    status, out, err = command(*arguments.split(), "-q", "--json", "r.json")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert err.startswith("halfwise check: ")
    assert words in err
    assert (tmp_path / "r.json").read_text() == "earlier"


def test_a_failed_run_leaves_the_earlier_report(command, tmp_path):
    (tmp_path / "r.html").write_text("earlier")
    status, _, err = command("cases.py:raises", "--html", "r.html")
    assert status == 2
    assert 'raise KeyError("no such data")' in err
    assert command("cases.py:interrupted", "--html", "r.html")[0] == 130
    assert (tmp_path / "r.html").read_text() == "earlier"


def test_a_missing_extra(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    message = "halfwise check: --hf needs Transformers: pip install transformers\n"
    assert command("--hf", "any/model", "-q") == (2, "", message)


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


def save_tokenizer(transformers, folder):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({word: at for at, word in enumerate("?abcdefg")}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


def save_bert(transformers, folder):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    transformers.BertModel(transformers.BertConfig(vocab_size=8, **sizes)).save_pretrained(folder)


def check_folder(command, *arguments):
    status, out, err = command("--hf", "model", "--modes", "float16", "--json", "-", *arguments)
    assert status in (0, 1), err
    report = hw.Report.from_json(out)
    assert report.failure is None
    assert report.ok == (status == 0)
    return report


def test_the_loaders_own_dtypes_are_used(command, transformers):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 2, "num_heads": 2}
    config = transformers.T5Config(vocab_size=8, decoder_start_token_id=0, **sizes)
    model = transformers.T5ForConditionalGeneration(config)
    layer = model.encoder.block[1].layer[1].DenseReluDense
    layer.wi.weight.data *= 1000
    layer.wo.weight.data *= 1000
    model.save_pretrained("model")
    save_tokenizer(transformers, "model")
    texts = ("--text", "a b c", "d e", "--no-backward")
    assert check_folder(command, *texts).ok
    report = check_folder(command, *texts, "--plain-cast")
    assert report.errors[0].module == "encoder.block.1.layer.1.DenseReluDense.wo"
    assert report.suggestions[0].passes


def test_an_image_model(command, transformers, tmp_path):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], layer_type="basic")
    transformers.ResNetForImageClassification(config).save_pretrained("model")
    processor = {"image_processor_type": "ConvNextImageProcessor", "size": {"shortest_edge": 32}}
    (tmp_path / "model" / "preprocessor_config.json").write_text(json.dumps(processor))
    pytest.importorskip("PIL.Image").new("L", (40, 50), 128).save("grey.png")
    made_up, grey = check_folder(command), check_folder(command, "--image", "grey.png", "--no-backward")
    assert made_up.outcomes["float16"]["backward"].error > 0
    assert made_up.layers[0].largest > 10 * grey.layers[0].largest
    assert "give --image" in command("--hf", "model", "--text", "a")[2]
    assert "give a PNG" in command("--hf", "model", "--image", "cases.py")[2]


def test_a_model_of_texts_and_images(command, transformers, tmp_path):
    pytest.importorskip("PIL")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.CLIPConfig(
        text_config={"vocab_size": 8, "bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 0, **sizes},
        vision_config={"image_size": 32, "patch_size": 16, **sizes},
    )
    transformers.CLIPModel(config).save_pretrained("model")
    save_tokenizer(transformers, "model")
    processor = {"image_processor_type": "CLIPImageProcessor", "size": 32, "crop_size": 32}
    (tmp_path / "model" / "preprocessor_config.json").write_text(json.dumps(processor))
    report = check_folder(command, "--text", "a b c", "d e " * 100)
    assert {"text_projection", "visual_projection"} <= {layer.module for layer in report.layers}
    assert 0 < report.outcomes["float16"]["backward"].error < 0.1
    assert "give --text and --image" in command("--hf", "model", "--audio", "cases.py")[2]


def test_a_speech_model(command, transformers):
    sizes = {f"{part}_{name}": 2 for part in ("encoder", "decoder") for name in ("layers", "attention_heads")}
    tokens = {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "decoder_start")}
    config = transformers.WhisperConfig(
        vocab_size=8, d_model=16, encoder_ffn_dim=16, decoder_ffn_dim=16, max_source_positions=50,
        begin_suppress_tokens=None, **sizes, **tokens,
    )  # fmt: skip
    transformers.WhisperForConditionalGeneration(config).save_pretrained("model")
    transformers.WhisperFeatureExtractor(chunk_length=1).save_pretrained("model")
    save_tokenizer(transformers, "model")
    wavfile.write("silence.wav", 8000, numpy.zeros((4000, 2), numpy.int16))
    made_up = check_folder(command, "--no-backward")
    silent = check_folder(command, "--audio", "silence.wav", "--no-backward")
    assert made_up.layers[0].largest != silent.layers[0].largest
    assert "convert it to WAV" in command("--hf", "model", "--audio", "cases.py")[2]


@pytest.mark.parametrize(
    ("kind", "scale", "zero"), [("int16", 2**15, 0), ("uint8", 128, 128), ("float32", 1, 0)]
)
def test_sounds_are_scaled_and_resampled(tmp_path, kind, scale, zero):
    def tone(rate):
        return 0.5 * numpy.sin(2 * numpy.pi * 100 * numpy.arange(rate) / rate)

    wavfile.write(tmp_path / "tone.wav", 44100, (tone(44100) * scale + zero).astype(kind))
    (sound,) = media.sounds([str(tmp_path / "tone.wav")], 16000)
    assert numpy.abs(sound - tone(16000))[50:-50].max() < 2 / 128


def test_a_model_without_a_tokenizer(command, transformers):
    save_bert(transformers, "model")
    status, _, err = command("--hf", "model", "-q")
    assert (status, err.count("\n")) == (2, 1)
    assert "save one beside the model" in err


def test_a_models_own_code_is_never_run(command, transformers, tmp_path):
    save_bert(transformers, "model")
    save_tokenizer(transformers, "model")
    (tmp_path / "model" / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    path = tmp_path / "model" / "config.json"
    config = json.loads(path.read_text())
    config["auto_map"] = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    path.write_text(json.dumps({**config, "attn_implementation": "no_such_kernel"}))
    assert check_folder(command, "--text", "a b c").ok  # by Transformers' own class and attention
    path.write_text(json.dumps({**config, "model_type": "own"}))
    status, _, err = command("--hf", "model", "-q")
    assert (status, err.count("\n")) == (2, 1)
    assert "never runs" in err
    assert not (tmp_path / "ran").exists()
