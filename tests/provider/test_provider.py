"""The provider's contract: ask, build, size the workspace, and execute on the caller's memory."""

import json
import math
import runpy
import sys
from pathlib import Path

import pytest
import torch

import wavesmith as ws
from building import ROOT
from hosting import fill_cache, obtained_count, small_integers  # noqa: F401
from wavesmith.provider import Graph, Node, Provider, Tensor

FORMAT_1 = Path(__file__).parent / "data" / "format1.json"
F32 = Tensor("f32", (4, 40))


def graph(*nodes, inputs=None, outputs=None):
    inputs = inputs or {"a": F32, "b": F32}
    return Graph(inputs, tuple(Node(op, tuple(ins), out) for op, *ins, out in nodes), outputs or {"y": F32})


def execute(place, source, **tensors):
    """The workspace lies between guard bytes, and starts at an odd address."""
    plan = Provider(place.name).build(source)
    tensors = {name: place.put(tensor) for name, tensor in tensors.items()}
    room = place.put(torch.full((plan.workspace_size + 128,), 0xA5, dtype=torch.uint8))
    plan.execute({name: tensor.data_ptr() for name, tensor in tensors.items()}, room.data_ptr() + 63)
    room = room.cpu()
    assert (room[:63] == 0xA5).all() and (room[63 + plan.workspace_size :] == 0xA5).all()
    return {name: tensor.cpu() for name, tensor in tensors.items()}, bool((room != 0xA5).any())


def test_a_graph_of_format_1_runs(place):
    room, mask = torch.randn(3 * 48), torch.rand(40) < 0.5
    found, _ = execute(place, FORMAT_1.read_text(), scores=room, mask=mask, narrow=torch.zeros(3, 40).half())
    scores = room.as_strided((3, 40), (48, 1), 1)
    assert torch.equal(found["narrow"], torch.where(mask, scores * 0.5, -math.inf).half())


def test_json_keeps_a_graph_whole():
    stored = Graph.read(FORMAT_1.read_bytes())
    assert json.loads(stored.to_json()) == json.loads(FORMAT_1.read_text())
    assert Graph.read(b"\xef\xbb\xbf" + FORMAT_1.read_bytes().replace(b"\n", b"\r\n")) == stored
    numbers = graph(("clamp", "a", -math.inf, 2**53 + 1, "c"), ("where", "b", "c", True, "y"))
    assert json.loads(numbers.to_json())["nodes"][0]["inputs"] == ["a", "-inf", 2**53 + 1]
    assert Graph.read(numbers.to_json()).nodes[1].inputs[2] is True


def test_a_chain_with_two_outputs_is_one_launch():
    device = ws.SimulatedDevice("gfx942")
    two = graph(("add", "a", "b", "s"), ("mul", "s", "s", "y"), outputs={"y": F32, "s": F32})
    tensors = {name: small_integers(4, 40) for name in "abys"}
    Provider(device).build(two).execute({name: tensor.data_ptr() for name, tensor in tensors.items()})
    assert torch.equal(tensors["s"], tensors["a"] + tensors["b"]) and torch.equal(tensors["y"], tensors["s"] ** 2)
    assert len(device.launches) == 1


@pytest.mark.parametrize("depth", [64, 4096])
def test_a_matmul_takes_its_followers(place, depth):
    """Few tiles and a long K is where a product splits, and needs its workspace."""
    x, w, bias = (small_integers(*shape, dtype=torch.float16) for shape in ((24, depth), (40, depth), (40,)))
    inputs = {"x": Tensor("f16", (24, depth)), "w": Tensor("f16", (depth, 40), (1, depth)), "b": Tensor("f16", (40,))}
    nodes = ("matmul", "x", "w", "p"), ("add", "p", "b", "s"), ("relu", "s", "y")
    layer = graph(*nodes, inputs=inputs, outputs={"y": Tensor("f16", (24, 40))})
    assert Provider(place.name).supports(layer).kernel == "matmul, then relu((product + x0))"
    found, _ = execute(place, layer, x=x, w=w, b=bias, y=torch.zeros(24, 40).half())
    assert torch.equal(found["y"], (x.float() @ w.float().T + bias).relu().half())


def test_a_graph_looks_up_rows_reduces_them_and_writes_them(place):
    table, ids, cache = small_integers(9, 40), torch.tensor([[8], [0], [3], [5]]), torch.zeros(9, 40)
    nodes = ("take", "t", "i", "x"), ("amax", "x", "m"), ("sub", "x", "m", "d"), ("put", "d", "i", "c")
    inputs = {"t": Tensor("f32", (9, 40)), "i": Tensor("i64", (4, 1))}
    rows = graph(*nodes, inputs=inputs, outputs={"m": Tensor("f32", (4, 1)), "c": Tensor("f32", (9, 1, 40))})
    found, _ = execute(place, rows.to_json(), t=table, i=ids, m=torch.zeros(4, 1), c=cache.clone())
    x = table[ids[:, 0]]
    assert torch.equal(found["m"], x.amax(1, True))
    assert torch.equal(found["c"], cache.index_copy(0, ids[:, 0], x - found["m"]))
    if not place.is_gpu:
        with pytest.raises(ws.ArgumentError, match="index 9 is out of range"):
            execute(place, rows, t=table, i=ids + 1, m=torch.zeros(4, 1), c=cache)


def select_graph(length):
    nodes = Node("gt", ("x", 0.25), "keep"), Node("select", ("x", "keep"), "kept", count="count")
    items = Tensor("f32", (length,))
    return Graph({"x": items}, nodes, {"kept": items, "count": Tensor("i64", ())})


def test_a_select_keeps_its_state_in_the_workspace(place):
    x = torch.randn(30_000)
    found, is_used = execute(place, select_graph(len(x)), x=x, kept=torch.zeros_like(x), count=torch.tensor(-1))
    assert torch.equal(found["kept"][: found["count"]], x[x > 0.25])
    assert is_used == (place.name != "cpu")


def test_a_plan_runs_on_buffers_of_any_16_byte_alignment(place):
    plan, before = Provider(place.name).build(graph(("add", "a", "b", "y"))), obtained_count()
    for start in (0, 4, 12):
        a, b, y = place.put(torch.randn(3, 176))[:, start : start + 160]
        plan.execute({"a": a.data_ptr(), "b": b.data_ptr(), "y": y.data_ptr()})
        assert torch.equal(y, a + b)
    expected = a + b
    plan.execute({"a": a.data_ptr(), "b": b.data_ptr(), "y": a.data_ptr()})
    assert torch.equal(a, expected) and obtained_count() == before


def test_other_names_numbers_and_sizes_share_a_kernel():
    Provider().build(graph(("mul", "a", 2.5, "t"), ("add", "t", "b", "y")))
    before, longer = obtained_count(), Tensor("f32", (999,))
    nodes = ("mul", "the first'", -7.0, "t"), ("add", "t", "import os", "y")
    Provider().build(graph(*nodes, inputs={"import os": longer, "the first'": longer}, outputs={"y": longer}))
    assert obtained_count() == before


SQUARE, DOUBLES = Tensor("f32", (8, 8)), Tensor("f64", (8, 8))
LONG = [("add", f"v{n}", f"v{n}", f"v{n + 1}") for n in range(300)]
COLUMN, IDS = Tensor("f32", (8, 1)), Tensor("i64", (8, 1))


@pytest.mark.parametrize(
    "nodes, inputs, output, reason",
    [
        ([("conv", "a", "a", "y")], {"a": SQUARE}, SQUARE, "no op 'conv'"),
        ([("a) + (a", "a", "y")], {"a": SQUARE}, SQUARE, "no op"),
        ([("relu", "a", "a", "y")], {"a": SQUARE}, SQUARE, "no op 'relu' of 2 inputs"),
        ([("matmul", "a", "a", "p"), ("matmul", "p", "a", "y")], {"a": SQUARE}, SQUARE, "a kernel each"),
        ([("relu", "a", "r"), ("matmul", "r", "a", "y")], {"a": SQUARE}, SQUARE, "only what follows"),
        ([("matmul", "a", "a", "y")], {"a": DOUBLES}, DOUBLES, "not f64"),
        ([("matmul", "a", "b", "y")], {"a": SQUARE, "b": F32}, SQUARE, r"cannot take shapes \(8, 8\), \(4, 40\)"),
        ([("relu", "a", "y")], {"a": SQUARE}, DOUBLES, "end with a cast"),
        ([("relu", "a", "y")], {"a": SQUARE}, F32, "has shape"),
        ([("relu", "a", "y")], {"a": SQUARE}, Tensor("f32", (8, 8), (0, 1)), "share memory"),
        ([("relu", "a", "y")], {"a": SQUARE, "b": SQUARE}, SQUARE, "nothing uses b"),
        ([*LONG, ("neg", "v300", "y")], {"v0": SQUARE}, SQUARE, "301 nodes"),
        ([("sum", "c", "s"), ("add", "s", "a", "y")], {"a": SQUARE, "c": COLUMN}, SQUARE, "not as wide"),
        ([("matmul", "a", "a", "p"), ("sum", "p", "y")], {"a": SQUARE}, COLUMN, "a kernel each"),
        ([("neg", "a", "n"), ("take", "n", "i", "y")], {"a": SQUARE, "i": IDS}, SQUARE, "must be inputs"),
        ([("take", "a", "a", "y")], {"a": SQUARE}, SQUARE, "cannot take shapes"),
        ([("put", "a", "i", "y")], {"a": SQUARE, "i": IDS}, SQUARE, "has shape"),
    ],
)
def test_a_no_has_its_reason_and_compiles_nothing(nodes, inputs, output, reason):
    refused, before = graph(*nodes, inputs=inputs, outputs={"y": output}), obtained_count()
    support = Provider().supports(refused)
    with pytest.raises(ws.WavesmithError, match=reason) as error:
        Provider().build(refused)
    assert not support and support.reason == str(error.value) and obtained_count() == before


def test_a_yes_compiles_nothing():
    before = obtained_count()
    assert Provider("sim:gfx1201").supports(graph(("hypot", "a", "b", "y"))).kernel == "hypot(x0, x1)"
    assert obtained_count() == before


@pytest.mark.parametrize(
    "old, new, message",
    [
        ('"format": 1', '"format": 2, "future": 0', "has format 2"),
        ('"shape": [40]', '"shape": [-40]', "negative"),
        ('"shape": [40]', '"shapes": [40]', "unknown field"),
        ("[48, 1]", "[48]", "2 sizes but 1 strides"),
        ('["masked"]', '["maskd"]', "did you mean masked"),
        ('"output": "scaled"', '"output": "mask"', "given twice"),
        ('"bool"', '"bit"', "unknown type"),
        ('{"narrow"', '{"wide"', "no node gives"),
        ("}\n", "", "not a graph"),
    ],
)
def test_what_is_not_a_graph_is_an_error(old, new, message):
    with pytest.raises(ws.SpecError, match=message):
        Provider().supports(FORMAT_1.read_text().replace(old, new))


def test_bad_buffers_are_refused_before_any_launch():
    room, count = torch.zeros(400), torch.tensor(-1)
    plan = Provider("sim:gfx942").build(select_graph(100))
    good = {"x": room.data_ptr(), "kept": room[200:].data_ptr(), "count": count.data_ptr()}
    for buffers, message in [
        ({"x": good["x"]}, "no buffer for kept"),
        (good | {"x": "room"}, "as an integer"),
        (good | {"x": 0}, "null"),
        (good | {"x": room.numpy()}, "takes an address, as an integer"),
        (good | {"x": good["x"] + 4}, "multiple of 16"),
        (good | {"kept": good["x"] + 16}, "share memory"),
        (good, "needs the address of a workspace"),
    ]:
        with pytest.raises(ws.ArgumentError, match=message):
            plan.execute(buffers)
    assert count == -1


def test_the_sample_host_finds_us_by_entry_point(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["host"])
    runpy.run_path(ROOT / "samples" / "provider_host.py")
    kernel, _, error = capsys.readouterr().out.partition(": largest error")
    assert kernel.startswith("matmul, then") and float(error) < 1e-4
