"""A small real model, served by llama.cpp. The weights are converted to its format once."""

import json
import shutil
import socket
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import gguf
import httpx2
import ml_dtypes  # noqa: F401 - teaches numpy the weights' bfloat16
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file

from tests.conftest import ROOT
from tests.support.waiting import until

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WEIGHTS = ROOT / ".cache" / "smollm2-135m-instruct.gguf"


@contextmanager
def served():
    """Gives the URL of an OpenAI-compatible endpoint."""
    program = shutil.which("llama-server")
    assert program, "Put llama-server on PATH. conda-forge has it as 'llama.cpp=*=cpu*'."
    if not WEIGHTS.exists():
        WEIGHTS.parent.mkdir(exist_ok=True)
        source = snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])
        _convert(Path(source), partial := WEIGHTS.with_suffix(".partial"))
        partial.rename(WEIGHTS)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = f"--host 127.0.0.1 --port {port} --threads 1 -c 2048 -n 96 --temp 0 --log-disable"
    with subprocess.Popen([program, "--model", WEIGHTS, *options.split()]) as server:

        def is_ready():
            assert server.poll() is None, "llama-server has stopped."
            with suppress(httpx2.TransportError):
                return httpx2.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success

        try:
            until(is_ready, deadline=300)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


def _convert(source, target):
    config = json.loads((source / "config.json").read_text())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    out = gguf.GGUFWriter(target, "llama")
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_block_count(config["num_hidden_layers"])
    out.add_head_count(heads["q_proj"])
    out.add_head_count_kv(heads["k_proj"])
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])
    out.add_rope_freq_base(config["rope_theta"])
    _add_tokenizer(out, source)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(source / "model.safetensors").items():
        if count := heads.get(name.split(".")[-2]):
            # llama.cpp rotates neighbouring rows, where the original pairs a head's two halves.
            halves = tensor.reshape(count, 2, -1, tensor.shape[1])
            tensor = halves.swapaxes(1, 2).reshape(tensor.shape)
        tensor = tensor.astype("float32" if tensor.ndim == 1 else "float16")
        out.add_tensor(names.get_name(name, try_suffixes=[".weight"]), tensor)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


def _add_tokenizer(out, source):
    tokenizer = json.loads((source / "tokenizer.json").read_text())
    ids, special = tokenizer["model"]["vocab"], {each["id"] for each in tokenizer["added_tokens"]}
    kinds = gguf.TokenType
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_token_list(sorted(ids, key=ids.get))
    out.add_token_types(
        [kinds.CONTROL if id in special else kinds.NORMAL for id in range(len(ids))]
    )
    gguf.SpecialVocab(source, load_merges=True).add_to_gguf(out)
