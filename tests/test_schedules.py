import pytest

from building import ROOT
from wavesmith.errors import SpecError
from wavesmith.ops.elementwise.schedule import schedule_for as elementwise_schedule
from wavesmith.schedules import Overrides
from wavesmith.targets import TARGETS


def test_gfx942_has_pytorchs_two_changes_by_default():
    schedule = elementwise_schedule(TARGETS["gfx942"], Overrides())
    assert (schedule.elements_per_thread, schedule.vector_bytes, schedule.nontemporal_loads) == (16, 16, True)


def test_a_file_of_format_1_gives_numbers_by_target_and_later_settings_win():
    overrides = Overrides().with_file(ROOT / "tests" / "data" / "format1" / "schedule.toml")
    assert elementwise_schedule(TARGETS["gfx942"], overrides).threads == 512
    assert elementwise_schedule(TARGETS["gfx950"], overrides).threads == 128
    assert elementwise_schedule(TARGETS["gfx942"], overrides.with_numbers({"threads": 64})).threads == 64


@pytest.mark.parametrize(
    "target, numbers, message",
    [
        ("gfx942", {"threads": 96}, "multiple of gfx942's wave of 64"),
        ("gfx942", {"threads": 0}, "multiple of gfx942's wave"),
        ("gfx1201", {"threads": 2048}, "up to 1024"),
        ("gfx942", {"vector_bytes": 12}, "power of two"),
        ("gfx942", {"elements_per_thread": -4}, "power of two"),
        ("gfx942", {"vector_byte": 8}, "did you mean vector_bytes"),
        ("gfx942", {"threads": True}, "must be a whole number"),
        ("gfx942", {"nontemporal_loads": "yes"}, "must be true or false"),
        ("cuda", {"nontemporal_loads": True}, "would ignore them"),
        ("cpu", {"threads": 4}, "must be 1 on cpu"),
    ],
)
def test_an_illegal_schedule_is_refused(target, numbers, message):
    with pytest.raises(SpecError, match=message):
        elementwise_schedule(TARGETS[target], Overrides().with_numbers(numbers))


@pytest.mark.parametrize(
    "text, message",
    [
        ("format = 2", "has format 2"),
        ("threads = 64", "under a heading"),
        ("[elementwse]", "did you mean elementwise"),
        ("[gfx942]\nthreads = 64", "not an op family"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, text, message):
    (tmp_path / "s.toml").write_text(text)
    with pytest.raises(SpecError, match=message):
        Overrides().with_file(tmp_path / "s.toml")
