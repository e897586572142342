"""Users' own transform scripts."""

import numpy as np
import pytest

import wavesmith as ws
from building import ROOT, build, code_of
from wavesmith.errors import CompileError

SHIPPED = (ROOT / "transforms" / "elementwise.mlir").read_text()
MATCHES_NOTHING = """module attributes {transform.with_named_sequence} {
  transform.named_sequence @__kernel_config(%func: !transform.any_op {transform.readonly}) {
    %none = transform.structured.match ops{["linalg.matmul"]} in %func : (!transform.any_op) -> !transform.any_op
    transform.annotate %none "seen" : !transform.any_op
    transform.yield
  }
}
"""


@pytest.fixture
def script(tmp_path):
    def write(text):
        (tmp_path / "mine.mlir").write_bytes(text.encode())
        return tmp_path / "mine.mlir"

    return write


def test_an_edited_copy_of_our_script_is_what_runs(script):
    edited = script("\ufeff" + SHIPPED.replace("$NONTEMPORAL_STORES", "true").replace("\n", "\r\n"))
    bundle = build("gfx942", script=edited, variants=slice(2))
    assert all(store.nontemporal for store in code_of(bundle).stores)
    assert [each.script for each in bundle.manifest.modules[0].dispatches] == ["mine.mlir", "elementwise.mlir"]
    device, x = ws.SimulatedDevice("gfx942"), np.arange(5000, dtype=np.int32)
    np.testing.assert_array_equal(ws.elementwise("x * 3", transform=edited)(x, device=device), x * 3)
    assert device.launches[0][1].nontemporal_bytes_stored == x.nbytes


def test_a_script_kept_from_the_first_release_still_works():
    bundle = build("gfx942", script=ROOT / "tests" / "data" / "format1" / "elementwise.mlir")
    assert (code_of(bundle).loads[0].width, code_of(bundle).loads[0].nontemporal) == (16, True)


@pytest.mark.parametrize("target", ["gfx942", "cuda", "cpu"])
@pytest.mark.parametrize("variants", [slice(1), slice(2)], ids=["alone", "among others"])
def test_a_script_that_matches_nothing_is_an_error(script, target, variants):
    with pytest.raises(CompileError, match=r"mine\.mlir matched nothing"):
        build(target, script=script(MATCHES_NOTHING), variants=variants)


def test_narrower_vectors_than_promised_are_an_error(script):
    narrow = "#promised = $VECTOR\n" + SHIPPED.replace("[$VECTOR]", "[2]")
    with pytest.raises(CompileError, match=r"did not take.*no 16-byte load; the widest is 4"):
        build("gfx942", script=script(narrow))


@pytest.mark.parametrize(
    "old, new, message",
    [
        ('transform.annotate %loads "nontemporal" = %hint : !op, !param', "", "did not take.*not nontemporal"),
        ("[$THREADS, 1, 1]", "[128, $THREADS, 1]", "mine.mlir|did not take|threads"),
        ("$THREADS", "$THREDS", r"unknown parameter \$THREDS; did you mean THREADS"),
        ("@__kernel_config", "@main", "no sequence named @__kernel_config"),
    ],
)
def test_a_schedule_that_did_not_take_is_an_error(script, old, new, message):
    assert old in SHIPPED
    with pytest.raises(CompileError, match=message):
        build("gfx942", script=script(SHIPPED.replace(old, new)))


@pytest.mark.parametrize("variants", [slice(1), slice(2)], ids=["alone", "among others"])
@pytest.mark.parametrize(
    "line", ["transform.no_such_op", "%a, %b = transform.split_handle %func : (!op) -> (!op, !op)"]
)
def test_an_error_in_a_script_shows_its_line(script, variants, line):
    marker = "    // Exactly one workgroup"
    text = SHIPPED.replace(marker, f"    {line}\n{marker}")
    number = text.splitlines().index(f"    {line}") + 1
    with pytest.raises(CompileError, match=rf"mine\.mlir:{number}:") as caught:
        build("gfx942", script=script(text), variants=variants)
    assert str(caught.value).splitlines()[1:] == [f"    {line}"]
