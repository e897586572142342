"""Files and folders: what is stored, what is refused, and what survives an interruption."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import wavesmith as ws
from quantize.support import assert_same_bits, mapped, to_torch, weights
from wavesmith.checkpoints import convert
from wavesmith.cli import main
from wavesmith.dtypes import BF16
from wavesmith.ops.quantize import reference
from wavesmith.ops.quantize.spec import FORMATS
from wavesmith.ops.quantize.storage.tensor_files import Slot, write_tensors

DATA = Path(__file__).with_name("data")
WAVESMITH = [sys.executable, "-m", "wavesmith"]


def run(*words):
    return main(list(map(str, words)))


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def layers():
    tensors = {f"{name}.weight": weights("f32", 64, 33 * 65, seed).reshape(33, 65) for seed, name in enumerate("ab")}
    return tensors | {"a.bias": np.ones(33, np.float16), "steps": np.array(3), "odd": np.arange(3, dtype=np.uint8)}


@pytest.fixture
def model(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    save_file(layers(), folder / "model.safetensors")
    (folder / "tokenizer.json").write_text("{}")
    (folder / "pytorch_model.bin").write_text("the same weights again")
    return folder


def test_a_file_of_format_1_still_reads():
    found, expected = ws.Quantized.load(DATA / "format-1.safetensors"), load_file(DATA / "format-1-values.safetensors")
    assert found.keys() == expected.keys() >= FORMATS.keys()
    for name, q in found.items():
        assert_same_bits(reference.dequantize(q.arrays, q.size, q.spec).reshape(q.shape), expected[name])


def test_a_newer_format_is_refused(tmp_path):
    save_file(layers(), tmp_path / "new.safetensors", {"wavesmith_format": "2"})
    with pytest.raises(ws.ArgumentError, match="has format '2', and this wavesmith reads up to 1"):
        ws.Quantized.load(tmp_path / "new.safetensors")


def test_save_and_load(tmp_path):
    x, table = weights("f32", 64), np.linspace(-1, 1, 256, dtype=np.float32)
    saved = {"n": ws.quantize(x, nested=True), "t": ws.quantize(x, "int8", 32, table=table), "e": ws.quantize(x[:0])}
    ws.Quantized.save(tmp_path / "q.safetensors", saved | {"n": mapped(to_torch, saved["n"])})
    for name, q in ws.Quantized.load(tmp_path / "q.safetensors").items():
        assert (q.spec, q.shape) == (saved[name].spec, saved[name].shape)
        for part, array in saved.pop(name).arrays.items():
            assert_same_bits(q.arrays[part], array)
    assert not saved


def test_scales_nested_with_another_table(tmp_path):
    q, path = ws.quantize(weights("f32", 64), nested=True), tmp_path / "q.safetensors"
    ws.Quantized.save(path, {"w": q})
    table = np.linspace(-1, 1, 256, dtype=np.float32)
    save_file(load_file(path) | {"w.nested_quant_map": table}, path)
    assert_same_bits(ws.Quantized.load(path)["w"].absmax, table[q.absmax] * q.nested_absmax + q.nested_offset)


@pytest.mark.parametrize("name", ["nf4", "mxfp4"])
def test_one_file_there_and_back_with_a_report(model, tmp_path, capsys, name):
    small, back = tmp_path / "q.safetensors", tmp_path / "back.safetensors"
    assert run("quantize", model / "model.safetensors", "-o", small, "-f", name, "--json") == 0
    report = {entry["name"]: entry for entry in json.loads(capsys.readouterr().out)}
    assert run("dequantize", small, "-o", back) == 0
    assert f"{name} to f32" in capsys.readouterr().out
    restored = load_file(back)
    assert restored.keys() == report.keys() == layers().keys()
    for key, x in layers().items():
        assert_same_bits(restored[key], ws.dequantize(ws.quantize(x, name)) if x.ndim == 2 else x)
        if x.ndim == 2:
            assert report[key]["relative_error"] == pytest.approx(np.linalg.norm(restored[key] - x) / np.linalg.norm(x))
            assert report[key]["largest_error"] == pytest.approx(np.abs(restored[key] - x).max())


def test_a_folder_keeps_its_other_files_and_can_be_written_again(model, tmp_path):
    needed = {"tokenizer.json", "voices.pt", "adapter_model.safetensors", "2_Dense/model.safetensors"}
    for name in (*needed, "onnx/model.onnx", ".git/HEAD", "consolidated.safetensors"):
        (model / name).parent.mkdir(exist_ok=True)
        (model / name).write_text(name)
    (model / "2_Dense" / "up").symlink_to("..")
    for name, out in [("nf4", model / "a"), ("fp4", model / "a"), ("nf4", model / "b")]:
        assert run("quantize", model, "-o", out, "-f", name) == 0
        assert contents(out).keys() == {"model.safetensors", ".wavesmith.json", *needed}
        assert all(contents(out)[each] == each.encode() for each in needed)
        assert ws.Quantized.load(out)["a.weight"].format == name
    assert [path.name for path in model.glob(".*")] == [".git"]


def poison(value):
    def damage(model, out):
        tensors = layers()
        tensors["b.weight"][5, 5] = value
        save_file(tensors, model / "model.safetensors")

    return damage


def with_index(text):
    def damage(model, out):
        (model / "model.safetensors").rename(model / "one.safetensors")
        (model / "model.safetensors.index.json").write_text(text)

    return damage


DAMAGE = {
    "b.weight holds NaN or infinite": poison(np.nan),
    "keep it with --skip b.weight": poison(-np.inf),
    "not a whole safetensors file": lambda model, out: os.truncate(model / "model.safetensors", 999),
    "holds no .safetensors file": lambda model, out: (model / "model.safetensors").unlink(),
    "config.json is not JSON": lambda model, out: (model / "config.json").write_text("{"),
    "is quantized already": lambda model, out: shutil.copy(out / "model.safetensors", model),
    "no f32, f16 or bf16 weight": lambda model, out: save_file(
        {"w.weight": np.ones((2, 2))}, model / "model.safetensors"
    ),
    "but there is no two.safetensors": with_index('{"weight_map": {"a.weight": "two.safetensors"}}'),
    "lists c.weight": with_index('{"weight_map": {"c.weight": "one.safetensors"}}'),
    "in its own folder": with_index('{"weight_map": {"a.weight": "../one.safetensors"}}'),
    "holds notes.txt": lambda model, out: (out / "notes.txt").write_text("mine"),
    "it is read-only": lambda model, out: out.chmod(0o555),
    "holds empty": lambda model, out: (out / "empty").mkdir(),
    "holds README.md": lambda model, out: [(each / "README.md").write_text(each.name) for each in (model, out)],
    "tokenizer.json has changed": lambda model, out: (out / "tokenizer.json").write_text("[]"),
    "model.safetensors has changed": lambda model, out: save_file(
        layers(), out / "model.safetensors", {"wavesmith_format": "1"}
    ),
    "not part of an earlier output": lambda model, out: (out / ".wavesmith.json").unlink(),
    "would replace the input": lambda model, out: (model / "vocab.json").symlink_to(out / "tokenizer.json"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_refusal_changes_nothing(model, tmp_path, capsys, message):
    assert run("quantize", model, "-o", tmp_path / "out") == 0
    DAMAGE[message](model, tmp_path / "out")
    before = contents(tmp_path)
    assert run("quantize", model, "-o", tmp_path / "out", "-f", "fp4") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and contents(tmp_path) == before


def test_an_edit_during_the_run_is_kept(model, tmp_path, monkeypatch):
    assert run("quantize", model, "-o", tmp_path / "out") == 0
    edited, measure = tmp_path / "out" / "tokenizer.json", convert._errors
    monkeypatch.setattr(convert, "_errors", lambda *given: edited.write_text("mine") and measure(*given))
    assert run("quantize", model, "-o", tmp_path / "out") == 1
    assert edited.read_text() == "mine"


def writer(how, model, tmp_path):
    """Writes one file, and says whether it did."""
    source, q = model / "model.safetensors", ws.quantize(np.ones(64, np.float32))
    if how == "dequantize":
        ws.Quantized.save(source := tmp_path / "source.safetensors", {"w": q})

    def write(path):
        if how != "save":
            return run(how, source, "-o", path) == 0
        with contextlib.suppress(ws.ArgumentError):
            return ws.Quantized.save(path, {"w": q}) is None
        return False

    return source, write


OCCUPANTS = {
    "text": lambda path, source: path.write_text("my notes"),
    "another model": lambda path, source: save_file(layers(), path),
    "a link to text": lambda path, source: path.symlink_to(source.with_name("notes.txt")),
    "a link to the input": lambda path, source: path.symlink_to(source),
    "a hard link to the input": lambda path, source: path.hardlink_to(source),
    "a pipe": lambda path, source: os.mkfifo(path),
}


@pytest.mark.parametrize(
    "how, occupant",
    [(how, each) for how in ("quantize", "dequantize", "save") for each in OCCUPANTS],
)
def test_the_input_or_a_file_of_another_kind_is_never_replaced(model, tmp_path, how, occupant):
    (source, write), path = writer(how, model, tmp_path), tmp_path / "out.safetensors"
    source.with_name("notes.txt").write_text("my notes")
    OCCUPANTS[occupant](path, source)
    before = contents(tmp_path), path.lstat().st_ino
    assert not write(path) and (contents(tmp_path), path.lstat().st_ino) == before


def test_saving_does_not_drop_a_models_plain_tensors(model, tmp_path):
    path = tmp_path / "q.safetensors"
    assert run("quantize", model / "model.safetensors", "-o", path) == 0
    with pytest.raises(ws.ArgumentError, match=r"holds a\.bias, which is not quantized"):
        ws.Quantized.save(path, ws.Quantized.load(path))


@pytest.mark.parametrize("how", ["quantize", "dequantize", "save"])
def test_a_linked_file_has_its_target_written_and_its_mode_kept(model, tmp_path, how):
    (_, write), link, target = writer(how, model, tmp_path), tmp_path / "out.safetensors", tmp_path / "blob"
    target.touch(0o600)
    link.symlink_to(target)
    assert write(link) and write(link)
    assert link.is_symlink() and load_file(target) and target.stat().st_mode & 0o777 == 0o600


def test_a_linked_folder_has_its_target_written_and_its_modes_kept(model, tmp_path):
    link, target = tmp_path / "out", tmp_path / "target"
    link.symlink_to(target)
    assert run("quantize", model, "-o", link) == 0
    modes = {target: 0o750, target / "model.safetensors": 0o600}
    for path, mode in modes.items():
        path.chmod(mode)
    assert run("quantize", model, "-o", link, "-f", "fp4") == 0
    assert link.is_symlink() and ws.Quantized.load(target)["a.weight"].format == "fp4"
    assert {path: path.stat().st_mode & 0o777 for path in modes} == modes


@pytest.mark.parametrize(
    "words, message",
    [
        ("quantize model -o model", "would replace the input"),
        ("quantize model -o .", "would replace the input"),
        ("quantize model/model.safetensors -o model/../model/model.safetensors", "would replace the input"),
        ("quantize model -o out.safetensors", "must be one too"),
        ("quantize model/model.safetensors -o out", "ends in .safetensors"),
        ("quantize model -o no/out", "its folder does not exist"),
        ("quantize absent -o out", "No such file"),
        ("quantize model -o out --skip c", "matches no tensor"),
        ("quantize model -o out --block-size 100", "power of two"),
        ("dequantize model -o out", "has no tensor that"),
    ],
)
def test_a_bad_command_is_named(model, tmp_path, capsys, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    before = contents(tmp_path)
    assert run(*words.split()) == 1
    assert message in capsys.readouterr().err and contents(tmp_path) == before


@pytest.mark.parametrize(
    "change, message",
    [
        ({"w.absmax": None}, "w: its absmax is missing"),
        ({"w.absmax": np.ones(1, np.float32)}, "takes 2 elements for absmax"),
        ({"w": None}, "describes no tensor"),
        ({"w.quant_state.bitsandbytes__nf4": np.frombuffer(b"{}", np.uint8)}, "missing required field"),
    ],
)
def test_a_damaged_weight_is_named(tmp_path, change, message):
    path = tmp_path / "q.safetensors"
    ws.Quantized.save(path, {"w": ws.quantize(np.ones(128, np.float32))})
    save_file({key: array for key, array in (load_file(path) | change).items() if array is not None}, path)
    with pytest.raises(ws.ArgumentError, match=message):
        ws.Quantized.load(path)


@pytest.mark.parametrize("source, output", [("model", "out"), ("model/model.safetensors", "out.safetensors")])
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_leaves_everything_as_it_was(model, tmp_path, monkeypatch, source, output, how):
    words = "quantize", tmp_path / source, "-o", tmp_path / output
    assert run(*words) == 0
    before, measure = contents(tmp_path), convert._errors

    def interrupt_the_second(name, *arrays):
        if name == "b.weight":
            signal.raise_signal(how)
        return measure(name, *arrays)

    monkeypatch.setattr(convert, "_errors", interrupt_the_second)
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts out ignoring it
    try:
        assert run(*words, "-f", "fp4") == 130
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert contents(tmp_path) == before


def large_model(folder, shapes):
    folder.mkdir()
    slots = {f"layers.{number}.weight": Slot.of(BF16, shape) for number, shape in enumerate(shapes)}
    values = weights("bf16", 64, 2**16)
    with (folder / "model.safetensors").open("wb") as file:
        write_tensors(file, slots, {}, ({name: np.resize(values, slot.shape)} for name, slot in slots.items()))
    return max(slot.length for slot in slots.values())


def test_a_killed_run_leaves_the_earlier_output_whole(model, tmp_path):
    assert run("quantize", model, "-o", tmp_path / "out") == 0
    large_model(tmp_path / "large", [(1024, 1024)] * 40)
    (tmp_path / "large" / "tokenizer.json").write_text("{}")
    before = contents(tmp_path / "out")
    with subprocess.Popen(
        [*WAVESMITH, "quantize", "large", "-o", "out"], cwd=tmp_path, stdout=subprocess.PIPE
    ) as process:
        assert b"error" in process.stdout.readline()
        process.kill()
    assert process.returncode == -signal.SIGKILL and contents(tmp_path / "out") == before


def peak_bytes(*words):
    """The high-water mark of a fresh process. Unlike getrusage's, it does not inherit this one's."""
    script = "import sys; from wavesmith.cli import main; main(sys.argv[1:]); print(open('/proc/self/status').read())"
    done = subprocess.run([sys.executable, "-c", script, *words, "-q"], capture_output=True, text=True, timeout=600)
    assert not done.stderr
    return int(done.stdout.partition("VmHWM:")[2].split()[0]) * 1024


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    "shapes",
    [
        pytest.param([(2048, 4096)] * 36, id="600 MB"),
        pytest.param([(49152, 576)] * 48, id="2.7 GB", marks=pytest.mark.full),
        pytest.param([(16384, 16384)] * 3, id="large tensors", marks=pytest.mark.full),
    ],
)
def test_memory_follows_the_largest_tensor_not_the_model(tmp_path, shapes):
    limit = 3 * large_model(tmp_path / "plain", shapes) + 500e6
    peaks = [
        peak_bytes("quantize", tmp_path / "plain", "-o", tmp_path / "small"),
        peak_bytes("dequantize", tmp_path / "small", "-o", tmp_path / "back"),
    ]
    for path in tmp_path.rglob("*.safetensors"):
        path.unlink()
    print(f"peaks {peaks}, limit {limit}")
    assert max(peaks) < limit
