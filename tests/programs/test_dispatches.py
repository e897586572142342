"""What each dispatch of an exported program takes, and that it computes what stock IREE does."""

import re
import runpy

import numpy as np
import pytest

import wavesmith as ws
from building import OPTIONS, ROOT
from exported import DATA, NAMES, compiled, dispatches, loaded, verify, widest
from wavesmith.ops.program.choice import recognise
from wavesmith.ops.program.elementwise import Rows
from wavesmith.ops.program.family import FAMILY, read_source
from wavesmith.ops.program.reading import read
from wavesmith.runtime.loading import Kernels
from wavesmith.schedules import Overrides
from wavesmith.targets import find_target

STREAMS = ["bias_gelu_dyn", "chunk_dyn", "vocab_dyn", "vocab_slice", "nchw", "rgb", "mixed", "cat", "transpose_add_dyn"]
OTHERS = ["embed_dyn", "rope", "mlp_dyn", "mm_two", "weights_inline", "dequant_nn"]


def cases(**usual):
    """Every program on both chips. Without --full, only the `usual` ones."""
    return [
        pytest.param(name, target, marks=() if name in usual[target] else pytest.mark.full)
        for target in ("gfx942", "gfx1201")
        for name in NAMES
        if name != "state"  # it has no plan, so the simulator cannot run it
    ]


@pytest.mark.parametrize(
    "name, target", cases(gfx942=STREAMS + OTHERS, gfx1201=["transpose_add_static", "weights_external"])
)
@pytest.mark.thinned
def test_the_machine_code_gives_what_stock_iree_gives(name, target):
    assert verify(compiled(name, target))
    assert not any(re.search("spills|did not take", each.reason) for each, _ in dispatches(compiled(name, target)))


@pytest.mark.parametrize(
    "name, target", cases(gfx942=["bias_gelu_dyn", "mixed", "bmm"], gfx1201=["transpose_add_static"])
)
def test_no_access_is_narrower_than_stock_irees(name, target):
    ours, stock = (dispatches(compiled(name, target, scheduled)) for scheduled in (True, False))
    stock = {dispatch.name: code for dispatch, code in stock}
    for dispatch, code in ours:
        assert widest(code.loads) >= widest(stock[dispatch.name].loads), dispatch.name
        assert widest(code.stores) >= widest(stock[dispatch.name].stores), dispatch.name


@pytest.mark.parametrize("name", STREAMS)
def test_streams_bypass_the_cache_sixteen_bytes_at_a_time(name):
    for dispatch, code in dispatches(compiled(name)):
        assert any((load.width, load.nontemporal) == (16, True) for load in code.loads), dispatch.name


def test_a_row_of_50257_is_read_in_vectors_and_its_bias_stays_cached():
    device, x = ws.SimulatedDevice("gfx942"), np.ones((3, 50257), "bfloat16")
    result = loaded("vocab_dyn")(x, x[0] * 3, device=device)
    ((_, counters),) = device.launches
    assert (result == 2).all()
    assert counters.nontemporal_bytes_loaded == 3 * 50256 * 2


@pytest.mark.parametrize("shape", [(0, 5), (3, 0), (1, 7), (8, 8), (9, 17), (70, 131)])
def test_a_transpose_is_exact_at_its_edges(shape):
    x = (np.arange(shape[0] * shape[1]) % 101).astype("bfloat16").reshape(shape)
    device, y = ws.SimulatedDevice("gfx942"), np.ones(shape[::-1], x.dtype)
    np.testing.assert_array_equal(loaded("transpose_add_dyn")(x, y, device=device), x.T + y)
    assert any(counters.lds_passes for _, counters in device.launches) == (min(shape) >= 8)
    assert not any(counters.lds_bank_conflicts for _, counters in device.launches)


@pytest.mark.parametrize("m, n, k", [(0, 9, 4), (5, 3, 0), (33, 7, 70), (130, 8, 64), (3, 137, 9)])
def test_a_product_of_dynamic_sizes_is_exact(m, n, k):
    a, b = (np.random.default_rng(0).integers(-2, 3, shape).astype("f2") for shape in ((m, k), (k, n)))
    np.testing.assert_array_equal(loaded("mm_alldyn")(a, b), a @ b)


@pytest.mark.parametrize(
    "numbers", [{"tile_n": 64, "waves_n": 4}, {"instruction": "mfma_32x32", "tile_m": 64, "waves_m": 2}]
)
@pytest.mark.full
def test_lanes_trade_sums_whatever_their_share_of_a_tile(numbers):
    bundle = compiled("mm_alldyn", **numbers)
    a, b = (np.random.default_rng(0).integers(-2, 3, shape).astype("f2") for shape in ((37, 16), (16, 77)))
    np.testing.assert_array_equal(Kernels(bundle, "sim:gfx942")["mm_alldyn"](a, b), a @ b)
    assert widest(dispatches(bundle)[0][1].stores) == 16


def test_a_dynamic_mlp_uses_matrix_instructions():
    found = dispatches(compiled("mlp_dyn"))
    assert [dispatch.schedule["instruction"] for dispatch, _ in found] == ["mfma_16x16"] * 3
    assert all(code.main_loop for _, code in found)
    assert "v_mfma_f32_16x16x16_bf16" in compiled("mlp_dyn").assembly(compiled("mlp_dyn").manifest.modules[0])


@pytest.mark.full
def test_an_epilogue_may_depend_on_where_it_is():
    """Causal attention scores: the mask comes from the row and the column."""
    q = np.ones((1, 2, 19, 64), "f2")
    v = np.broadcast_to(np.arange(19, dtype="f2")[:, None], q.shape)
    np.testing.assert_allclose(loaded("attn")(q, q, v)[0, 1, :, 5], np.arange(19) / 2, rtol=2e-3)


def test_what_each_dispatch_is_taken_for():
    target, source = find_target("gfx942"), read_source(DATA / "weights_inline.mlir")
    found = [recognise(each, target) for each in read(source, target, OPTIONS).dispatches]
    assert [each.family for each in found] == ["gemm", "rowwise", "rowwise"]
    assert (found[0].work.shape, found[0].work.layout) == ((1, 8, 64, 64), "nt")


def test_a_small_array_is_spread_over_more_workgroups():
    elements = [
        dispatches(compiled(name))[0][0].schedule["elements_per_thread"] for name in ("chunk_static", "chunk_dyn")
    ]
    assert elements == [8, 16]


def test_a_number_can_go_to_one_dispatch():
    found = dispatches(compiled("cat", threads=128, **{"2:threads": 512, "dispatch_3:nontemporal_loads": False}))
    assert [code.threads for _, code in found] == [128, 128, 512, 128]
    assert [any(load.nontemporal for load in code.loads) for _, code in found] == [True, True, True, False]


def test_a_kernel_that_fails_its_checks_gives_way_unless_the_user_chose_its_numbers(monkeypatch):
    monkeypatch.setattr(Rows, "broken_promises", lambda *_: iter(["it is too narrow"]))
    ((dispatch, code),) = dispatches(compiled.__wrapped__("chunk_dyn"))
    assert (dispatch.script, any(load.nontemporal for load in code.loads)) == ("", False)
    assert dispatch.reason.endswith("it is too narrow")
    with pytest.raises(ws.CompileError, match="did not take"):
        compiled.__wrapped__("chunk_dyn", threads=128)


def test_a_dispatch_can_be_left_to_iree():
    ((dispatch, code),) = dispatches(compiled("chunk_dyn", **{"0:schedule": "iree"}))
    assert (dispatch.reason, any(load.nontemporal for load in code.loads)) == ("schedule=iree was set", False)


@pytest.mark.parametrize(
    "number, message",
    [
        ("7:threads", "has no dispatch '7'"),
        ("1:tile_m", "tile_m is not a number of .*reduction"),
        ("0:threads", "threads is not a number of .*matmul"),
        ("0:split_k", "split_k must be 1"),
        ("0:schedule", "can only be iree"),
        ("thread", "unknown .* number 'thread'"),
    ],
)
def test_a_number_that_cannot_apply_is_an_error(number, message):
    with pytest.raises(ws.SpecError, match=message):
        compiled("weights_inline", **{number: 64})


def test_bytecode_compiles_to_the_same_code(tmp_path):
    from wavesmith.compiler import ir

    root = ir.parse((DATA / "u8.mlir").read_text())
    with (tmp_path / "u8.mlirbc").open("wb") as file:
        root.write_bytecode(file)
    bundle = FAMILY.build("u8", read_source(tmp_path / "u8.mlirbc"), find_target("gfx942"), Overrides(), OPTIONS)
    assert bundle.manifest.kernels == compiled("u8").manifest.kernels
    assert bundle.files["u8.gfx942.s"] == compiled("u8").files["u8.gfx942.s"]


def test_kernels_are_found_in_ptx_under_their_own_names():
    ((dispatch, code),) = dispatches(compiled("chunk_dyn", "cuda"))
    assert (dispatch.symbol, widest(code.loads)) == (dispatch.name.replace("$", "_"), 16)


def test_the_sample_runs(capsys):
    runpy.run_path(ROOT / "samples" / "run_model.py")
    assert capsys.readouterr().out.count("launched") == 3
