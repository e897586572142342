import importlib

import pytest

from wavesmith.bench import Row, report
from wavesmith.errors import DeviceError
from wavesmith.ops.kernel_list import read_kernel_list


def test_a_report_holds_the_machine_the_checks_and_why_anything_was_skipped(wavesmith, tmp_path, monkeypatch):
    assert {entry.family for entry in read_kernel_list(report._KERNELS)} >= {
        "elementwise",
        "select",
        "quantize",
        "gemm",
    }
    (tmp_path / "k.toml").write_text("[kernels.add]\nexpr = 'a + b'\ndtype = 'f32'\n")
    monkeypatch.setattr(report, "_KERNELS", tmp_path / "k.toml")
    if report.gpus("hip") or report.gpus("cuda"):
        pytest.skip("it would time this machine's GPU")
    done = wavesmith("bench", "tuning", "--only", "gpu", "--report", "report.md")
    text = (tmp_path / "report.md").read_text()
    assert (done.status, done.out) == (0, "report.md: nothing failed\n")
    for part in ("IREE runtime", "ok      add on cpu", "skipped: there is no GPU"):
        assert part in text


def test_a_section_that_fails_loses_no_figure(wavesmith, monkeypatch):
    def section():
        yield Row("an early row", "here", 2.0)
        raise DeviceError("the GPU fell over")

    monkeypatch.setattr(importlib.import_module("wavesmith.bench.startup"), "SECTIONS", {"gpu": section})
    done = wavesmith("bench", "startup")
    assert (done.status, "an early row" in done.out, "failed: the GPU fell over" in done.err) == (1, True, True)
