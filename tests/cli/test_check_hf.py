"""`halfwise check --hf`, on small models that the tests save."""

import json
import sys

import numpy
import pytest
from scipy.io import wavfile

import halfwise as hw
from halfwise._cli import hub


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
    (sound,) = hub.read_sounds([str(tmp_path / "tone.wav")], 16000)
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
