"""What the simulator cannot see: cache scopes, hints and widths, read from the compiled code."""

import re
from dataclasses import replace

import numpy as np
import pytest

import wavesmith as ws
from wavesmith.compiler import iree
from wavesmith.isa.assembly import parse_assembly
from wavesmith.isa.summary import summarize
from wavesmith.jit.family import Job
from wavesmith.ops.select import family
from wavesmith.ops.select.family import FAMILY
from wavesmith.ops.select.payload import write_payload
from wavesmith.ops.select.schedule import schedule_for
from wavesmith.ops.select.spec import spec_from
from wavesmith.schedules import Overrides, shipped_script
from wavesmith.targets import TARGETS

# The marks of device scope on a load and on a store, by major version. Some stores have none.
_SCOPE_MARKS = {
    **dict.fromkeys(("gfx908", "gfx90a"), ({"glc"}, None)),
    **dict.fromkeys(("gfx942", "gfx950"), ({"sc1"}, {"sc1"})),
    **dict.fromkeys(("gfx1030", "gfx1031", "gfx1032", "gfx1034", "gfx1035", "gfx1036"), ({"glc", "dlc"}, None)),
    **dict.fromkeys(("gfx1100", "gfx1101", "gfx1102", "gfx1103", "gfx1150", "gfx1151", "gfx1152"), ({"glc"}, None)),
    **dict.fromkeys(("gfx1200", "gfx1201"), ({"scope:SCOPE_DEV"}, {"scope:SCOPE_DEV"})),
}
_SELECT = spec_from("select", {"where": "x > 0", "dtype": "f32"})
_CUMSUM = spec_from("cumsum", {"dtype": "f32"})


def _build(spec, chip, keep_ir=None, script=None, **numbers):
    target = TARGETS[chip]
    overrides = Overrides(scripts=(("", script),) if script else ()).with_numbers(numbers)
    bundle = FAMILY.build(
        "k", spec, target, overrides, iree.Options(120, keep_ir), FAMILY.variants(spec, target, overrides)[:1]
    )
    return bundle.assembly(bundle.manifest.modules[0])


@pytest.mark.parametrize(
    "chip, spec, words",
    [(name, _SELECT, 1) for name, target in TARGETS.items() if target.driver == "hip"]
    + [(name, _CUMSUM, 2) for name in ("gfx942", "gfx1100", "gfx1201")],
)
@pytest.mark.thinned
def test_status_words_are_read_and_written_at_device_scope(chip, spec, words, tmp_path):
    """The items have 4 bytes, so an access of 8 is to a status, or is select's one store of its count."""
    instructions = parse_assembly(_build(spec, chip, tmp_path))["contiguous"].instructions
    loads, stores = (
        [set(each.modifiers) for each in instructions if re.fullmatch(f"global_{kind}_(dwordx2|b64)", each.mnemonic)]
        for kind in ("load", "store")
    )
    load_marks, store_marks = _SCOPE_MARKS[chip]
    assert len(loads) >= words
    assert all(load_marks <= modifiers for modifiers in loads)
    assert len(stores) == 2 * words + spec.counts
    if store_marks:
        assert sum(store_marks <= modifiers for modifiers in stores) == 2 * words
    (atomic,) = (each for each in instructions if each.mnemonic.startswith("global_atomic_add"))
    assert ("scope:SCOPE_DEV" in atomic.modifiers) == chip.startswith("gfx12")

    (optimized,) = tmp_path.rglob("*.optimized.ll")
    atomics = re.findall(r"(load atomic|store atomic|atomicrmw)(.*)", optimized.read_text())
    assert all('syncscope("agent") monotonic' in rest for _, rest in atomics)
    kinds = [kind for kind, _ in atomics]
    assert (kinds.count("store atomic"), kinds.count("atomicrmw")) == (2 * words, 1)


def test_status_words_have_device_scope_in_ptx():
    ptx = _build(_SELECT, "cuda")
    assert len(re.findall(r"st\.relaxed\.gpu\.global\.b64", ptx)) == 2
    assert set(re.findall(r"ld\.\S*global\S*(?<!\.v2)\.b64", ptx)) == {"ld.relaxed.gpu.global.b64"}


@pytest.mark.parametrize("spec", [{"op": "cumsum"}, {"op": "select", "where": "x + x > 1"}])
def test_an_f64_is_never_stored_in_halves_in_ptx(spec):
    """ptxas compiles a 32-bit store from a register that holds an f64 as a conversion to an integer."""
    ptx = _build(spec_from(spec["op"], {**spec, "dtype": "f64"}), "cuda")
    assert re.search(r"st\.global\.b64", ptx)
    assert not re.search(r"st\.global\.b32|st\.shared\.b32\s+\[.*\], %rd", ptx)


def test_the_prefetch_comes_before_the_ticket():
    ptx = _build(_SELECT, "cuda", prefetch=True)
    assert ptx.index("prefetch.global.L2") < ptx.index("atom.")


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
@pytest.mark.thinned
def test_tickets_are_the_default(target):
    assert schedule_for(target, Overrides()).tile_order == "ticket"


@pytest.mark.parametrize("chip", ["gfx942", "gfx1201"])
def test_a_schedule_shows_in_the_code(chip):
    numbers = {"threads": 128, "items_per_thread": 12, "vector_bytes": 8, "loads_in_flight": 6, "back_off": 320}
    hints = {"nontemporal_loads": True, "nontemporal_stores": True}
    assembly = _build(_SELECT, chip, tile_order="block_id", **numbers, **hints)
    code = summarize(assembly, TARGETS[chip])["contiguous"]
    assert code.threads == 128
    assert [load.width for load in code.loads if load.nontemporal] == [8] * 6
    assert any(store.nontemporal for store in code.stores)
    assert 128 * 12 * 4 <= code.lds_bytes < 128 * 13 * 4
    assert "s_sleep 5" in assembly
    assert "global_atomic" not in assembly


@pytest.mark.parametrize(
    "lost, message",
    [
        ({"tile_order": "block_id"}, "it draws no ticket"),
        ({"nontemporal_loads": False}, "its loads are not nontemporal"),
        ({"vector_bytes": 4}, "it has no 16-byte load"),
        ({"back_off": 0}, "it does not back off"),
    ],
)
def test_a_schedule_that_did_not_take_is_an_error(monkeypatch, lost, message):
    def write_another(spec, target, variants):
        return write_payload(spec, target, [(walk, replace(each, **lost), call) for walk, each, call in variants])

    monkeypatch.setattr(family, "write_payload", write_another)
    with pytest.raises(ws.CompileError, match=f"did not take on contiguous for gfx942: {message}"):
        _build(_SELECT, "gfx942")


def test_a_script_may_not_launch_other_threads_than_the_payload_has():
    script = shipped_script("select")
    with pytest.raises(ws.CompileError, match="workgroups have 64 threads"):
        _build(_SELECT, "gfx942", script=replace(script, text=script.text.replace("$THREADS", "64")))


def test_the_input_is_read_once():
    x, device = np.ones(16 * 4096, np.float32), ws.SimulatedDevice("gfx942")
    ws.select(x, "x > 0", device=device, schedule={"items_per_thread": 16})
    (_, reset), (_, scan) = device.launches
    assert reset.bytes_loaded == 0
    assert scan.nontemporal_bytes_loaded == x.nbytes
    assert scan.bytes_loaded < 1.1 * x.nbytes  # the rest is statuses
    assert scan.atomics == scan.workgroups == 16


def test_the_cpu_never_spins():
    (unit,) = FAMILY.write(
        _SELECT,
        FAMILY.variants(_SELECT, TARGETS["cpu"], Overrides()),
        Job(_SELECT.signature, TARGETS["cpu"], Overrides(), iree.Options()),
    )
    assert b"scf.for" in unit.source.data and b" atomic" not in unit.source.data
