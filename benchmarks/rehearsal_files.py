"""Checkpoints of gemma4-31B's size with random weights, laid out as the published files are.

The target follows google/gemma-4-31B-it-qat-w4a16-ct: compressed-tensors W4A16, symmetric, in
groups of 32, in one file that also holds a vision tower and a copy of the embedding as `lm_head`.
The head follows RedHatAI/gemma-4-31B-it-speculator.eagle3. Its embedding is not the target's, as
with any retrained target. Names and shapes are written out here, not taken from the engine.
"""

import json
import math
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

# Small checkpoints with the published configs' keys, and Gemma's special tokens and template.
MODELS = Path(__file__).parents[1] / "tests" / "checkpoints"
GROUP = 32
_ITEM_BYTES = {"BF16": 2, "I32": 4, "I64": 8, "BOOL": 1}
_CODE_SPREAD = 2.5  # the standard deviation of the INT4 codes
_POOL = 1 << 24  # values that are drawn once; tensors are cut from them at random places
_VISION_LAYERS = 27


@dataclass(frozen=True)
class Sizes:
    """A Gemma 4 model's dimensions. The defaults are the 31B's."""

    layers: int = 60
    hidden: int = 5376
    heads: int = 32
    head_dim: int = 256
    vocab: int = 262144
    draft_vocab: int = 32000
    vision: int = 1152

    def config(self) -> dict:
        """The keys that the target's config and the head's have in common."""
        return {
            "hidden_size": self.hidden,
            "intermediate_size": 4 * self.hidden,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.heads // 2,
            "head_dim": self.head_dim,
            "vocab_size": self.vocab,
            "max_position_embeddings": 262144,
        }


@dataclass(frozen=True)
class Planned:
    """A tensor that is yet to be written. `pieces` yields its values in order."""

    dtype: str
    shape: tuple[int, ...]
    pieces: Callable[[], Iterator[np.ndarray]]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * _ITEM_BYTES[self.dtype]


class Values:
    """Random tensors whose sizes keep activations near 1 through any depth."""

    def __init__(self) -> None:
        self._random = np.random.default_rng(0)
        self._normal = self._random.standard_normal(_POOL, np.float32)
        nibbles = (self._normal * _CODE_SPREAD + 8.5).clip(0, 15).astype(np.uint8)
        self._words = (nibbles[::2] | nibbles[1::2] << 4).view(np.int32)

    def matrix(self, outputs: int, inputs: int) -> Planned:
        return self._cut("BF16", (outputs, inputs), lambda x: _bfloat16(x * inputs**-0.5))

    def near(self, value: float, *shape: int) -> Planned:
        return self._cut("BF16", shape, lambda x: _bfloat16((1 + x / 50) * value))

    def quantized(self, module: str, outputs: int, inputs: int) -> dict[str, Planned]:
        scale = inputs**-0.5 / _CODE_SPREAD
        return {
            f"{module}.weight_packed": self._cut("I32", (outputs, inputs // 8), lambda x: x),
            f"{module}.weight_scale": self.near(scale, outputs, inputs // GROUP),
            f"{module}.weight_shape": _given("I64", np.array([outputs, inputs], np.int64)),
        }

    def _cut(self, dtype: str, shape: tuple[int, ...], convert: Callable) -> Planned:
        pool, seed = self._words if dtype == "I32" else self._normal, self._random.integers(1 << 62)
        count, step = math.prod(shape), len(pool) // 8

        def pieces() -> Iterator[np.ndarray]:
            random = np.random.default_rng(seed)
            for done in range(0, count, step):
                start = random.integers(len(pool) - step)
                yield convert(pool[start : start + min(step, count - done)])

        return Planned(dtype, shape, pieces)


def target_tensors(sizes: Sizes, values: Values) -> dict[str, Planned]:
    hidden, text = sizes.hidden, "model.language_model"
    embedding = values.matrix(sizes.vocab, hidden)
    tensors = {"lm_head.weight": embedding, f"{text}.embed_tokens.weight": embedding}
    tensors[f"{text}.norm.weight"] = values.near(1, hidden)
    for index, kind in enumerate(_layer_types(sizes)):
        layer, full = f"{text}.layers.{index}", kind == "full_attention"
        head_dim = 2 * sizes.head_dim if full else sizes.head_dim
        queries, keys = sizes.heads * head_dim, sizes.heads // (8 if full else 2) * head_dim
        for module, shape in _linears(hidden, hidden, queries, keys).items():
            if not (full and module.endswith("v_proj")):  # there, values come from the keys
                tensors |= values.quantized(f"{layer}.{module}", *shape)
        for norm in ("input", "post_attention", "pre_feedforward", "post_feedforward"):
            tensors[f"{layer}.{norm}_layernorm.weight"] = values.near(1, hidden)
        # Gemma 4 leaves the scaling of attention scores to these norms.
        tensors[f"{layer}.self_attn.q_norm.weight"] = values.near(head_dim**-0.5, head_dim)
        tensors[f"{layer}.self_attn.k_norm.weight"] = values.near(1, head_dim)
        tensors[f"{layer}.layer_scalar"] = values.near(1, 1)
    # The engine skips the tower, so only its prefix and its rough size are the real ones.
    for index in range(_VISION_LAYERS):
        name = f"model.vision_tower.encoder.layers.{index}.weight"
        tensors[name] = values.matrix(16 * sizes.vision, sizes.vision)
    return tensors


def head_tensors(sizes: Sizes, values: Values) -> dict[str, Planned]:
    hidden, queries = sizes.hidden, sizes.heads * sizes.head_dim
    linears = _linears(hidden, 2 * hidden, queries, queries // 2)
    matrices = {f"layers.0.{module}": shape for module, shape in linears.items()}
    matrices["embed_tokens"] = sizes.vocab, hidden
    matrices["fc"] = hidden, 3 * hidden
    matrices["lm_head"] = sizes.draft_vocab, hidden
    tensors = {f"{module}.weight": values.matrix(*shape) for module, shape in matrices.items()}
    for norm in ("input_layernorm", "hidden_norm", "post_attention_layernorm"):
        tensors[f"layers.0.{norm}.weight"] = values.near(1, hidden)
    tensors["norm.weight"] = values.near(1, hidden)
    rows = np.arange(sizes.draft_vocab, dtype=np.int64)
    ids = rows * (sizes.vocab // sizes.draft_vocab)
    tensors["d2t"] = _given("I64", ids - rows)
    tensors["t2d"] = _given("BOOL", np.isin(np.arange(sizes.vocab), ids))
    return tensors


def write_target(folder: Path, sizes: Sizes, values: Values) -> None:
    tiny = MODELS / "gemma4-tiny"
    config = json.loads((tiny / "config.json").read_text())
    config["text_config"] |= sizes.config() | {
        "num_hidden_layers": sizes.layers,
        "layer_types": _layer_types(sizes),
        "sliding_window": 1024,
        "num_global_key_value_heads": sizes.heads // 8,
        "global_head_dim": 2 * sizes.head_dim,
    }
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": GROUP}
    config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head", "re:.*vision.*"],
    }
    tokenizer = json.loads((tiny / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab |= {f"▁{number}▁": number for number in range(len(vocab), sizes.vocab)}
    _write(folder, config, target_tensors(sizes, values))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    for name in ("chat_template.jinja", "generation_config.json", "tokenizer_config.json"):
        shutil.copyfile(tiny / name, folder / name)


def write_head(folder: Path, sizes: Sizes, values: Values) -> None:
    config = json.loads((MODELS / "gemma4-tiny-eagle3" / "config.json").read_text())
    config["transformer_layer_config"] |= sizes.config()
    config["draft_vocab_size"] = sizes.draft_vocab
    config["eagle_aux_hidden_state_layer_ids"] = [2, sizes.layers // 2, sizes.layers - 3]
    _write(folder, config, head_tensors(sizes, values))


def _layer_types(sizes: Sizes) -> list[str]:
    return (["sliding_attention"] * 5 + ["full_attention"]) * (sizes.layers // 6)


def _linears(hidden: int, inputs: int, queries: int, keys: int) -> dict[str, tuple[int, int]]:
    """A layer's matrices as (outputs, inputs). Its attention takes `inputs` features."""
    return {
        "self_attn.q_proj": (queries, inputs),
        "self_attn.k_proj": (keys, inputs),
        "self_attn.v_proj": (keys, inputs),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (4 * hidden, hidden),
        "mlp.up_proj": (4 * hidden, hidden),
        "mlp.down_proj": (hidden, 4 * hidden),
    }


def _bfloat16(values: np.ndarray) -> np.ndarray:
    return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)


def _given(dtype: str, values: np.ndarray) -> Planned:
    return Planned(dtype, values.shape, lambda: iter([values]))


def _write(folder: Path, config: dict, tensors: dict[str, Planned]) -> None:
    """One safetensors file, piece by piece, since it may be larger than memory."""
    order = sorted(tensors, key=lambda name: (-_ITEM_BYTES[tensors[name].dtype], name))
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name in order:
        tensor = tensors[name]
        start, end = end, end + tensor.nbytes
        header[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in order:
            file.writelines(piece.data for piece in tensors[name].pieces())
