"""A plain decoding step beside one bare pass of prepacked oneDNN linears over the same weights.

python benchmarks/bare_linears.py [LLAMA_CHECKPOINT]
"""

import sys
import time
from statistics import median

import torch

import dist_specdec
from dist_specdec.checkpoint.folder import Folder
from dist_specdec.checkpoint.weights import Weights
from dist_specdec.models.reading import read_decoder

TURNS, STEPS = 13, 12
FUSED = (
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    ("self_attn.o_proj",),
    ("mlp.gate_proj", "mlp.up_proj"),
    ("mlp.down_proj",),
)


def prepack(source: str) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each product's one-row input and its matrix."""
    folder = Folder(source)
    folder.weights.download()
    checkpoint = read_decoder(folder)
    weights = Weights(checkpoint, torch.device("cpu"), lambda _: None)
    layers = range(len(checkpoint.shape.layers))
    products = [[f"layers.{n}.{name}" for name in names] for n in layers for names in FUSED]
    products.append(["embed_tokens" if checkpoint.shape.tied_head else "lm_head"])
    packed = []
    for names in products:
        matrix = torch.cat([weights.read(f"{name}.weight", torch.bfloat16) for name in names])
        x = torch.randn(1, matrix.shape[1]).bfloat16()
        packed.append((x, torch.ops.mkldnn._reorder_linear_weight(matrix, 8)))
    return packed


def main(source: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct") -> None:
    products, bare, ours = prepack(source), [], []
    with dist_specdec.start(source, runtime="local", device="cpu", dtype="bfloat16") as engine:
        for _ in range(TURNS):
            began = time.perf_counter()
            for x, matrix in products * STEPS:
                torch.ops.mkldnn._linear_pointwise(x, matrix, None, "none", [], "")
            bare.append(1e3 * (time.perf_counter() - began) / STEPS)
            result = engine.generate("Write a long story.", max_tokens=STEPS + 1, ignore_eos=True)
            ours.append(1e3 / result.stats.decode_tokens_per_s)
    print(f"bare oneDNN pass {median(bare):.1f} ms, plain step {median(ours):.1f} ms")
    print(f"ratio {median(ours) / median(bare):.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
