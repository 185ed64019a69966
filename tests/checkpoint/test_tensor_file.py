"""The safetensors reader, against the safetensors library and on files larger than memory."""

import json
import os
import subprocess
import sys
import tracemalloc

import pytest
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from dist_specdec import CheckpointError
from dist_specdec.checkpoint import tensor_file
from dist_specdec.checkpoint.tensor_file import TensorFile
from dist_specdec.cli.output_file import fingerprints
from dist_specdec.config.request import make_request
from tests.builders import EMBEDDING, edit_json, local, plan, read_tensors, variant
from tests.support import GEMMA, GEMMA_HEAD, expected_cases

TYPES = [torch.uint8, torch.int8, torch.float8_e4m3fn, torch.bfloat16, torch.float16]
TYPES += [torch.float32, torch.int32, torch.int64]
CASE = expected_cases(GEMMA_HEAD)[0]


def write(path, header, data=b"", hole=0):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text + data)
        file.truncate(file.tell() + hole)
    return path


def entry(dtype, shape, start, end):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_every_slice_has_the_bytes_that_the_library_reads(dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_file, "_BYTES_AT_ONCE", 100)
    shapes = {"scalar": (), "empty": (0, 3), "vector": (9,), "matrix": (9, 7), "cube": (9, 7, 2)}
    generator, path = torch.Generator().manual_seed(0), tmp_path / "file"
    tensors = {n: torch.randint(100, s, generator=generator).to(dtype) for n, s in shapes.items()}
    save_file(tensors, path, {"format": "pt"})
    ours = TensorFile(path)
    with safe_open(path, "pt") as theirs:
        assert (list(ours.entries), ours.metadata) == (theirs.offset_keys(), theirs.metadata())
        for name, shape in shapes.items():
            cuts = [(), (range(2, 9),), (range(1, 8), range(3, 5)), (range(4, 4), range(7))]
            for spans in cuts[: 1 if name == "empty" else None]:
                if len(spans) <= len(shape):
                    wanted = theirs.get_tensor(name)[tuple(slice(s.start, s.stop) for s in spans)]
                    found = ours.read(name, *spans)
                    assert found.shape == wanted.shape
                    assert found.tobytes() == bytes(wanted.flatten().view(torch.uint8).tolist())


@pytest.mark.parametrize(
    ("header", "size"),
    [
        (b"{", 0),
        (b"[1]", 0),
        (b"\xff\xfe", 0),
        ({"a": 3}, 0),
        ({"a": entry("F32", [2], 0, 8)}, 7),
        ({"a": entry("F32", [2], 0, 8)}, 9),
        ({"a": entry("F32", [3], 0, 8)}, 8),
        ({"a": entry("F32", [-2], 0, 8)}, 8),
        ({"a": entry("F32", [2], 4, 12)}, 12),
        ({"a": entry("F32", [2], 0, 8), "b": entry("F32", [2], 4, 12)}, 12),
        ({"__metadata__": {"format": 1}}, 0),
    ],
)
def test_a_file_that_the_library_refuses_is_refused(header, size, tmp_path):
    path = write(tmp_path / "file", header, bytes(size))
    with pytest.raises(SafetensorError):
        safe_open(path, "pt")
    with pytest.raises(CheckpointError, match="file is truncated or damaged"):
        TensorFile(path)


def test_a_file_that_is_replaced_during_a_load_is_not_misread(tmp_path):
    save_file({"b": torch.ones(4)}, path := tmp_path / "file")
    opened = TensorFile(path)
    save_file({"a": torch.zeros(4), "b": torch.ones(4)}, path)
    with pytest.raises(CheckpointError, match="changed while it was being loaded"):
        opened.read("b")


def test_a_slice_takes_no_more_memory_than_it_has(tmp_path):
    size = 2 * 32768 * 4096
    path = write(tmp_path / "file", {"a": entry("BF16", [32768, 4096], 0, size)}, hole=size)
    tracemalloc.start()
    try:
        part = TensorFile(path).read("a", range(32768), range(512))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert part.nbytes == size // 8 and peak < 1.5 * part.nbytes


def test_a_checkpoint_runs_from_a_file_that_could_never_be_mapped(tmp_path):
    """Its text tensors lie beyond a hole of 1 TB, in a process that may map half of that."""
    folder = variant(GEMMA, tmp_path / "model", tensors={EMBEDDING: read_tensors(GEMMA)[EMBEDDING]})
    path, hole = folder / "model.safetensors", 10**12
    content = path.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    header = {"model.vision_tower.vast": entry("U8", [hole], 0, hole)}
    for name, each in json.loads(content[8:start]).items():
        if "data_offsets" in each:
            header[name] = each | {"data_offsets": [hole + at for at in each["data_offsets"]]}
    try:
        with write(path, header, hole=hole).open("ab") as file:
            file.write(content[start:])
        limited = ["sh", "-c", f'ulimit -v {hole // 2048}; exec "$@"', "sh", sys.executable]
        engine = ["--target", folder, "--draft", GEMMA_HEAD, "--runtime=local", "--dtype=fp32"]
        request = ["--prompt", CASE["prompt"], "--raw-prompt", f"--num-gen={CASE['max_tokens']}"]
        command = [*limited, "-m", "dist_specdec", "generate", *engine, *request, "--json"]
        assert json.loads(subprocess.check_output(command))["token_ids"] == CASE["token_ids"]
    finally:
        path.unlink()


def with_stored_head(folder, head):
    """gemma4-tiny, with `lm_head` in a shard of its own."""
    variant(GEMMA, folder)
    save_file({"lm_head.weight": head}, folder / "head.safetensors")
    index = json.loads((path := folder / "model.safetensors.index.json").read_text())
    index["weight_map"]["lm_head.weight"] = "head.safetensors"
    path.write_text(json.dumps(index))
    return folder


def test_a_tied_head_that_is_stored_again_is_held_once_and_changes_nothing(tmp_path):
    folder = with_stored_head(tmp_path / "model", read_tensors(GEMMA)[EMBEDDING])

    def observe():
        laid = plan(folder, dtype="bfloat16")
        with local(folder, dtype="bfloat16") as engine:
            logprobs = engine.generate(CASE["prompt_ids"], max_tokens=8, logprobs=5).logprobs
        return laid.target, (logprobs, fingerprints(laid, [make_request("Hi", {})]))

    tied, results = observe()
    edit_json(folder / "config.json", {"tie_word_embeddings": False})
    untied, untied_results = observe()
    assert tied.shape.tied_head and untied.tensors.keys() - tied.tensors.keys() == {
        "lm_head.weight"
    }
    assert results == untied_results


def test_a_stored_head_that_differs_in_its_last_value_is_loaded(tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_file, "_BYTES_AT_ONCE", 1000)
    head = read_tensors(GEMMA)[EMBEDDING].clone()
    head[-1, -1] += 1
    target = plan(with_stored_head(tmp_path / "model", head)).target
    assert not target.shape.tied_head
    assert os.path.basename(target.tensors["lm_head.weight"].file) == "head.safetensors"
