"""A user's script for one dispatch of a program, and flags for IREE."""

from pathlib import Path

import pytest

from building import ROOT
from exported import dispatches
from wavesmith.runtime.loading import read_bundle

COMPILE = ("compile", ROOT / "samples" / "model.mlir", "-t", "gfx942", "-o", "k.wsb", "-q")
# IREE's plainest pipeline, in workgroups of one wave.
MINE = """!op = !transform.any_op
module attributes {transform.with_named_sequence} {
  transform.named_sequence @__kernel_config(%func: !op {transform.readonly}) {
    %root = transform.structured.match ops{["linalg.generic"]} in %func : (!op) -> !op
    %tiles = transform.param.constant #iree_gpu.lowering_config<{workgroup = [1, $WAVE], thread = [1, 1]}>
        -> !transform.any_param
    transform.annotate %root "lowering_config" = %tiles : !op, !transform.any_param
    %launch = transform.param.constant #iree_codegen.translation_info<pipeline = #iree_gpu.pipeline<TileAndFuse>
        workgroup_size = [$WAVE, 1, 1] subgroup_size = $WAVE> -> !transform.any_param
    transform.annotate %func "translation_info" = %launch : !op, !transform.any_param
    transform.yield
  }
}
"""


def built():
    return dispatches(read_bundle(Path("k.wsb")))


def test_a_script_for_one_dispatch_leaves_ours_on_the_others(wavesmith):
    Path("mine.mlir").write_text(MINE)
    assert wavesmith(*COMPILE).status == 0
    before = built()
    assert wavesmith(*COMPILE, "--transform", "1:mine.mlir").status == 0
    first, (own, code), last = built()
    assert (own.script, code.threads, before[1][1].threads) == ("mine.mlir", 64, 256)
    for (now, code_now), (then, code_then) in ((first, before[0]), (last, before[2])):
        assert (now.schedule, code_now.main_loop.order) == (then.schedule, code_then.main_loop.order)
    assert wavesmith("verify", "k.wsb").status == 0


@pytest.mark.parametrize(
    "option, text, message",
    [("7:mine.mlir", MINE, "has no dispatch '7'"), ("0:mine.mlir", MINE.replace("$WAVE]", "$SWEEP]"), "only $TARGET")],
    ids=["no such dispatch", "another family's parameter"],
)
def test_a_script_that_cannot_apply_is_refused(wavesmith, option, text, message):
    Path("mine.mlir").write_text(text)
    wavesmith(*COMPILE, "--transform", option).assert_fails_with(message)


def test_a_flag_reaches_iree_and_is_recorded(wavesmith):
    add = ("compile", "--expr=-x", "--dtype", "f32", "-t", "gfx942", "-o", "k.wsb", "-q")
    assert wavesmith(*add, "--iree-flag=--iree-rocm-waves-per-eu=2").status == 0
    assert "--iree-rocm-waves-per-eu=2" in read_bundle(Path("k.wsb")).manifest.modules[0].flags
    finished = wavesmith(*add, "--iree-flag=--no-such-flag")
    assert finished.status and "no-such-flag" in finished.err
