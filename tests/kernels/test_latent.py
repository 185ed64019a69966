"""Latent attention's C kernels against the torch reference, and against themselves for invariance.

tests/models/test_latent.py holds both to transformers.
"""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from dist_specdec import ConfigError
from dist_specdec.config.caches import PAGE
from dist_specdec.config.options import Options
from dist_specdec.config.shapes import IndexerShape, LatentShape
from dist_specdec.kernels.batch import Batch, branching_row
from dist_specdec.kernels.interface import PagedKv
from dist_specdec.kernels.latent import IndexKeys, LatentHeads
from dist_specdec.kernels.native import latent as native_latent
from dist_specdec.kernels.quantized import Quantized
from dist_specdec.kernels.selection import choose_kernels
from tests.kernels.test_kernels import NATIVE, make

CPU = torch.device("cpu")
FP8 = torch.float8_e4m3fn
# No width is a multiple of a vector's.
DENSE = LatentShape(70, None, 11, 6, interleaved=True, growth=0.3, growth_period=50)
SPARSE = replace(DENSE, interleaved=False, indexer=IndexerShape(heads=19, head_dim=13, chosen=260))
VALUE_DIM = 7
LAYERS = 2
# Each sequence's rows to attend for. They cross a page, a second segment, the indexer's count, and
# the length from which segments grow.
RUNS = range(18), range(236, 264), range(1917, 1923)
LONGEST = RUNS[-1].stop


def batch_of(runs):
    return Batch.of_runs([(slot, run.start, [0] * len(run)) for slot, run in enumerate(runs)], CPU)


def matrix_of(kind, heads):
    size = heads * (DENSE.nope_dim + VALUE_DIM), DENSE.rank
    if kind in (torch.float32, torch.bfloat16):
        return (0.2 * torch.randn(size)).to(kind)
    scales = 0.01 + 0.03 * torch.rand(size[0], 3)
    if kind == FP8:
        return Quantized((8 * torch.randn(size)).to(FP8), scales, None, 32)
    if kind == torch.int8:
        codes = torch.randint(-128, 128, size, dtype=kind)
        return Quantized(codes, (scales[:, :1] / 8).bfloat16(), None, DENSE.rank)
    codes = torch.randint(256, (size[0], size[1] // 2), dtype=kind)
    return Quantized(codes, scales.half(), (6 + 4 * torch.rand(size[0], 3)).half(), 32)


class Layer:
    """Random weights, and inputs for every position. Whatever is not stored in its cache is NaN."""

    def __init__(self, shape, heads=5, matrix=torch.bfloat16, pool=torch.bfloat16):
        torch.manual_seed(1)
        self.shape, self.heads, self.matrix = shape, heads, matrix_of(matrix, heads)
        pages = -(-LONGEST // PAGE)
        table = LAYERS * torch.randperm(len(RUNS) * pages, dtype=torch.int32).view(-1, pages)
        blank = torch.full((LAYERS * table.numel(), PAGE, shape.width), torch.nan)
        self.kv = PagedKv(blank.to(pool), table)
        indexer = SPARSE.indexer
        widths = {
            "compressed": shape.rank + shape.rope_dim,
            "queries": heads * (shape.nope_dim + shape.rope_dim),
            "rotation": shape.rope_dim,
            "index keys": indexer.head_dim,
            "index queries": indexer.heads * indexer.head_dim,
            "index weights": indexer.heads,
        }
        self.inputs = {name: 0.2 + torch.randn(LONGEST + 3, n) for name, n in widths.items()}
        self.norms = [0.5 + torch.rand(n) for n in (shape.rank, *[indexer.head_dim] * 2)]

    def rows(self, name, batch):
        """A row's inputs follow from its position and its token, which is 0 to 2."""
        return self.inputs[name][batch.positions + batch.tokens]

    def store(self, latent, batch, layer=0):
        norm, *index_norm = self.norms
        index = IndexKeys(self.rows("index keys", batch), *index_norm)
        latent.store(
            self.rows("compressed", batch),
            norm,
            index if self.shape.indexer else None,
            self.rows("rotation", batch),
            self.shape,
            PagedKv(self.kv.pool[layer:], self.kv.table),
            batch,
        )

    def fill(self, latent):
        self.store(latent, batch_of([range(run.stop) for run in RUNS]))
        return self

    def select(self, latent, batch):
        inputs = (self.rows(name, batch) for name in ("index queries", "index weights", "rotation"))
        return latent.select(*inputs, self.shape, self.kv, batch)

    def attend(self, latent, batch, held=None):
        """`[rows, heads, value_dim]`, for the heads that are `held`."""
        held, height = held or range(self.heads), self.shape.nope_dim + VALUE_DIM
        matrix = latent.pack(self.matrix[held.start * height : held.stop * height])
        heads = LatentHeads(self.shape, len(held), VALUE_DIM, 0.11, matrix)
        queries = self.rows("queries", batch).unflatten(1, (self.heads, -1))
        queries = queries[:, held.start : held.stop].flatten(1).contiguous()
        queries = latent.absorb(queries, self.rows("rotation", batch), heads, batch)
        chosen = self.select(latent, batch) if self.shape.indexer else None
        mixed = latent.attend(queries, chosen, heads, self.kv, batch)
        return latent.expand(mixed, heads).unflatten(1, (len(held), -1))


@pytest.mark.parametrize("backend", NATIVE)
@pytest.mark.parametrize("shape", [DENSE, SPARSE], ids=["dense", "sparse"])
@pytest.mark.parametrize(
    ("pool", "step"), [(torch.float32, 0), (torch.bfloat16, 2**-7), (FP8, 2**-3)]
)
def test_stored_entries_are_the_references(backend, shape, pool, step):
    found, expected = Layer(shape, pool=pool), Layer(shape, pool=pool)
    for layer, kernels in (found, make(backend)), (expected, make("torch")):
        layer.inputs["compressed"][3, -1] = 1e4  # beyond FP8
        layer.store(kernels.latent, batch_of(RUNS))
    found, expected = found.kv.pool.float(), expected.kv.pool.float()
    torch.testing.assert_close(found, expected, rtol=step + 1e-6, atol=1e-5, equal_nan=True)
    if step:  # only a value next to a tie may round the other way
        assert (found.nan_to_num() != expected.nan_to_num()).sum() < 5


@pytest.mark.parametrize("backend", NATIVE)
@pytest.mark.parametrize(
    ("shape", "heads", "matrix", "pool"),
    [
        (DENSE, 1, torch.float32, torch.float32),
        (DENSE, 113, torch.bfloat16, torch.bfloat16),
        (SPARSE, 17, FP8, FP8),
        (SPARSE, 3, torch.int8, torch.bfloat16),
        (DENSE, 3, torch.uint8, FP8),
    ],
)
def test_attention_matches_the_reference(backend, shape, heads, matrix, pool):
    native, reference, batch = make(backend).latent, make("torch").latent, batch_of(RUNS)
    layer = Layer(shape, heads, matrix, pool).fill(native)
    expected = layer.attend(reference, batch)
    torch.testing.assert_close(layer.attend(native, batch), expected, atol=3e-5, rtol=1e-4)
    assert expected.std() > 0.1


@pytest.mark.parametrize("backend", NATIVE)
@pytest.mark.parametrize("shape", [DENSE, SPARSE], ids=["dense", "sparse"])
def test_a_heads_bits_depend_on_no_other_head_row_or_thread(backend, shape, monkeypatch):
    kernels, batch = make(backend), batch_of(RUNS)
    layer = Layer(shape, heads=83).fill(kernels.latent)
    whole = layer.attend(kernels.latent, batch)
    monkeypatch.setattr(native_latent, "_PARTIAL_FLOATS", 1)  # so that rows take turns
    for threads, held, rows in [
        (1, range(70, 71), slice(None)),
        (3, range(5, 38), slice(51, 52)),
        (2, range(83), slice(15, 22)),
    ]:
        kernels._call.threads = threads
        found = layer.attend(kernels.latent, Batch(batch.data[:, rows].contiguous()), held)
        assert torch.equal(found, whole[rows, held.start : held.stop])


@pytest.mark.parametrize("backend", [*NATIVE, "torch"])
@pytest.mark.parametrize("weight", [0.0, torch.nan])
def test_the_indexer_takes_the_earliest_of_keys_that_tie_or_have_no_score(backend, weight):
    latent, batch = make(backend).latent, batch_of(RUNS)
    layer = Layer(SPARSE).fill(latent)
    layer.inputs["index weights"].fill_(weight)
    for chosen, position in zip(layer.select(latent, batch), batch.positions, strict=True):
        assert chosen[: position + 1].tolist() == list(range(min(position + 1, len(chosen))))


@pytest.mark.parametrize("backend", [*NATIVE, "torch"])
@pytest.mark.parametrize("shape", [DENSE, SPARSE], ids=["dense", "sparse"])
def test_a_trees_rows_and_kept_entries_are_those_of_chains_beside_padding(backend, shape):
    latent, slot = make(backend).latent, 2
    anchor = 479  # the last of a page, and of a segment
    # Places and tokens: the root has two children, and the second has a child and a grandchild.
    nodes = [([], 0), ([480], 1), ([481], 2), ([481, 482], 1), ([481, 482, 483], 2)]
    rows = [branching_row(token, slot, anchor, path) for path, token in nodes]
    padding = [branching_row(0, 0, 0, [])] * 3
    tree = Batch(torch.tensor(rows + padding, dtype=torch.int32).T.contiguous())
    path = [0, 2, 3, 4]
    chain = Batch(tree.data[:3, path].contiguous())

    branched, straight = Layer(shape).fill(latent), Layer(shape).fill(latent)
    for number in range(LAYERS):
        branched.store(latent, tree, number)
        straight.store(latent, chain, number)
    found = branched.attend(latent, tree)
    assert torch.equal(found[path], straight.attend(latent, chain))
    assert found.isfinite().all()

    latent.keep_paths(branched.kv, LAYERS, tree, torch.tensor([[*path, -1]], dtype=torch.int32))
    page = int(branched.kv.table[slot, 480 // PAGE])
    kept, expected = (each.kv.pool[page : page + LAYERS, :3] for each in (branched, straight))
    assert torch.equal(kept, expected)


@pytest.mark.parametrize(
    ("change", "words"),
    [({"rank": 2043}, "up to 2048"), ({"indexer": IndexerShape(129, 16, 8)}, "up to 128 heads")],
)
def test_a_layer_that_is_too_wide_for_the_c_kernels_gets_torchs(change, words, caplog):
    model = SimpleNamespace(layers=[SimpleNamespace(head_dim=16, latent=replace(DENSE, **change))])
    assert choose_kernels(Options(target="any"), model, CPU, torch.float32).name == "torch"
    assert words in caplog.text
    with pytest.raises(ConfigError, match=words):
        choose_kernels(Options(target="any", kernels="native"), model, CPU, torch.float32)
