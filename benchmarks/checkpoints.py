"""Synthetic BF16 checkpoints of real models' shapes, written in bounded memory."""

import json
import math
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors.numpy import save_file

from qconvert.inputs.locate import open_checkpoint
from qconvert.io.header import Tensor
from qconvert.io.header_writer import write_header

POOL_VALUES = 1 << 24
TINY_LLAMA = Path(__file__).parent.parent / "fixtures" / "tiny-llama"


class Widths(NamedTuple):
    hidden: int
    inner: int
    vocabulary: int


LLAMA_3_8B = Widths(4096, 14336, 128256)


def write(folder: Path, shapes: dict[str, tuple[int, ...]], config: dict, shard_bytes: float = 5e8) -> Path:
    """Values are N(0, 0.02), cut at random places from one pool: drawing billions would take longer than the runs."""
    rng = np.random.default_rng(0)
    pool = ((rng.standard_normal(POOL_VALUES, np.float32) * 0.02).view(np.uint32) >> 16).astype(np.uint16)
    groups, size = [[]], 0
    for name, shape in shapes.items():
        tensor = Tensor(name, "BF16", shape)
        if groups[-1] and size + tensor.nbytes > shard_bytes:
            groups, size = [*groups, []], 0
        groups[-1].append(tensor)
        size += tensor.nbytes
    folder.mkdir(parents=True, exist_ok=True)
    names = [f"model-{number:05}-of-{len(groups):05}.safetensors" for number in range(1, len(groups) + 1)]

    def fill(name: str, tensors: list[Tensor], cuts: np.random.Generator) -> None:
        head, size = write_header(name, tensors, {"format": "pt"})
        with open(folder / name, "wb") as file:
            file.write(head)
            left = (size - len(head)) // 2
            while left:
                piece = pool[cuts.integers(POOL_VALUES // 2) :][:left]
                file.write(piece)
                left -= len(piece)

    with ThreadPoolExecutor() as threads:
        list(threads.map(fill, names, groups, rng.spawn(len(groups))))
    weight_map = {tensor.name: name for name, tensors in zip(names, groups, strict=True) for tensor in tensors}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps({**config, "dtype": "bfloat16", "tie_word_embeddings": False}))
    return folder


def _decoder(layers: int, hidden: int, vocabulary: int, mlp: dict[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
    kv = max(hidden // 4, 128)
    rows = {"q_proj": hidden, "k_proj": kv, "v_proj": kv, "o_proj": hidden}
    layer = {f"self_attn.{name}": (count, hidden) for name, count in rows.items()} | mlp
    layer |= {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    body = {f"model.layers.{number}.{name}.weight": shape for number in range(layers) for name, shape in layer.items()}
    table = (vocabulary, hidden)
    return {"model.embed_tokens.weight": table, **body, "model.norm.weight": (hidden,), "lm_head.weight": table}


def _mlp(prefix: str, hidden: int, inner: int) -> dict[str, tuple[int, ...]]:
    return {
        f"{prefix}.gate_proj": (inner, hidden),
        f"{prefix}.up_proj": (inner, hidden),
        f"{prefix}.down_proj": (hidden, inner),
    }


def _config(kind: str, architecture: str, layers: int, hidden: int, inner: int, vocabulary: int) -> dict:
    return {
        "model_type": kind,
        "architectures": [architecture],
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "vocab_size": vocabulary,
        "num_attention_heads": hidden // 128,
        "num_key_value_heads": max(hidden // 512, 1),
        "head_dim": 128,
    }


def llama(folder: Path, gigabytes: float, shard_bytes: float = 5e8, narrow: bool = False) -> Path:
    """Mistral-7B's widths, or a quarter of them if narrow or under 1 GB, with as many layers as fill the size."""
    hidden, inner, vocabulary = (1024, 3584, 4096) if narrow or gigabytes < 1 else (4096, 14336, 32000)
    mlp = _mlp("mlp", hidden, inner)
    ends, one = (2 * sum(map(math.prod, _decoder(count, hidden, vocabulary, mlp).values())) for count in (0, 1))
    layers = max(round((gigabytes * 1e9 - ends) / (one - ends)), 1)
    return dense(folder, layers, Widths(hidden, inner, vocabulary), shard_bytes)


def dense(folder: Path, layers: int, widths: Widths, shard_bytes: float = 5e8) -> Path:
    hidden, inner, vocabulary = widths
    return write(
        folder,
        _decoder(layers, hidden, vocabulary, _mlp("mlp", hidden, inner)),
        _config("llama", "LlamaForCausalLM", layers, hidden, inner, vocabulary) | {"rms_norm_eps": 1e-5},
        shard_bytes,
    )


def moe(folder: Path, layers: int, experts: int, hidden: int, inner: int, vocabulary: int = 32000) -> Path:
    mlp = {"self_attn.q_norm": (128,), "self_attn.k_norm": (128,), "mlp.gate": (experts, hidden)}
    for number in range(experts):
        mlp |= _mlp(f"mlp.experts.{number}", hidden, inner)
    config = _config("qwen3_moe", "Qwen3MoeForCausalLM", layers, hidden, inner, vocabulary)
    return write(
        folder,
        _decoder(layers, hidden, vocabulary, mlp),
        config | {"num_experts": experts, "moe_intermediate_size": inner},
    )


def with_tokenizer(folder: Path) -> Path:
    for file in TINY_LLAMA.glob("tokenizer*"):
        shutil.copy(file, folder)
    return folder


def adapter(folder: Path, base: Path, rank: int) -> Path:
    """LoRA on every linear layer, in FP32, as PEFT saves it."""
    rng, tensors = np.random.default_rng(0), {}
    for name, (_, _, shape) in open_checkpoint(base).tensors.items():
        if name.endswith("_proj.weight"):
            for part, sides in (("A", (rank, shape[1])), ("B", (shape[0], rank))):
                key = f"base_model.model.{name.removesuffix('weight')}lora_{part}.weight"
                tensors[key] = rng.standard_normal(sides, np.float32) * 0.01
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": ".*_proj"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def one_tensor(folder: Path, gigabytes: float) -> Path:
    return write(
        folder,
        {"model.layers.0.mlp.down_proj.weight": (round(gigabytes * 1e9 / 65536), 32768)},
        {"model_type": "llama"},
    )
