"""llama.cpp as a peer: a Llama model's weights in its file format, and `llama-bench` on them."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers

from .processes import InChild

# Its instruction set is fixed when it is built, so the Makefile builds one for each cap on PyTorch's.
PROGRAM = Path(sys.executable).with_name("llama-bench" + os.environ.get("ATEN_CPU_CAPABILITY", ""))


class Llama:
    """With the dtype int8, its weights are Q8_0: 8 bits each, and a scale for every 32."""

    def __init__(self, name, dtype):
        if not PROGRAM.exists():
            sys.exit("benchmarks: llama.cpp is not built. Run `make llama`.")
        self._folder = tempfile.TemporaryDirectory()
        self._file = Path(self._folder.name, "model.gguf")
        # In a child, so that those forked later do not inherit the model's memory.
        InChild(name, lambda: None).apply(_write, dtype, self._file)

    def seconds(self, prompt=0, tokens=0, depth=0):
        """To read a prompt, or to write tokens after `depth` others, which are not timed."""
        counts = ["-t", torch.get_num_threads(), "-p", prompt, "-n", tokens, "-d", depth, "-r", 1]
        command = [PROGRAM, "-m", self._file, *map(str, counts), "-o", "json"]
        (result,) = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
        return result["avg_ns"] / 1e9


def _write(name, dtype, path):
    """For timing only: it has no tokenizer, and its heads' rows are not in llama.cpp's order."""
    import gguf

    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=dtype if dtype.is_floating_point else torch.float32
    )
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    kinds = {torch.bfloat16: gguf.GGMLQuantizationType.BF16, torch.float16: gguf.GGMLQuantizationType.F16}
    for name, parameter in model.named_parameters():
        name, weight = names.get_name(name, try_suffixes=[".weight"]), parameter.detach()
        if weight.dim() == 1:  # llama.cpp takes a norm's weights in float32
            writer.add_tensor(name, weight.float().numpy())
        elif dtype is torch.int8:
            kind = gguf.GGMLQuantizationType.Q8_0
            writer.add_tensor(name, gguf.quantize(weight.numpy(), kind), raw_dtype=kind)
        else:
            writer.add_tensor(name, weight.view(torch.uint8).numpy(), raw_dtype=kinds[weight.dtype])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
