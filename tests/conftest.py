"""Where the op tests run. By default that is the CPU and the simulator; docs/development.md has the options."""

import os
import shutil
import tempfile
import zlib
from collections import defaultdict

import pytest

from places import Place

MAIN_TARGETS = ("gfx942", "gfx950", "gfx1100", "gfx1201")
_PLACES = {"place", "every_place", "real_place"}
_MANY_CASES = 5


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="the whole sweep, not a seeded sample")
    parser.addoption("--device", help="run the op tests on this device alone, such as hip:0")
    parser.addoption(
        "--fill-cache", metavar="TARGET", help="run the op tests on the CPU, and compile them for TARGET too"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "full: part of the whole sweep only")
    config.addinivalue_line("markers", "sampled: without --full, each case runs on only one of the simulated chips")
    config.addinivalue_line("markers", "thinned: without --full, a seeded third of its cases run")
    config.addinivalue_line("markers", "gpu: needs a real GPU, named with --device")
    # Workers inherit the variable, so they share one cache.
    if "WAVESMITH_CACHE" not in os.environ:
        folder = os.environ["WAVESMITH_CACHE"] = tempfile.mkdtemp(prefix="wavesmith-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder))
    os.environ["TRITON_CACHE_DIR"] = os.path.join(os.environ["WAVESMITH_CACHE"], "triton")


def pytest_generate_tests(metafunc):
    """`place` is the CPU and gfx942. `every_place` adds the other main chips, as --full does to `place`."""
    option = metafunc.config.getoption
    for fixture in _PLACES & set(metafunc.fixturenames):
        chips = MAIN_TARGETS if fixture == "every_place" or option("--full") else MAIN_TARGETS[:1]
        names = ["cpu", *(f"sim:{chip}" for chip in chips if fixture != "real_place")]
        if option("--device") or option("--fill-cache"):
            names = [option("--device") or "cpu"]
        metafunc.parametrize(fixture, [Place(name, option("--fill-cache")) for name in names], ids=names)


def _is_in_sample(item):
    place = item.callspec.params["every_place"]
    chosen = MAIN_TARGETS[zlib.crc32(item.name.replace(place.name, "").encode()) % len(MAIN_TARGETS)]
    return not place.is_simulated or place.name == f"sim:{chosen}"


def _left_to_the_whole_sweep(items):
    """Two thirds, seeded, of the cases of each test that has many, where every case is a compile."""
    cases = defaultdict(list)
    for item in items:
        if _PLACES & set(item.fixturenames) or item.get_closest_marker("thinned"):
            cases[item.function].append(item)
    shuffled = (sorted(own, key=lambda item: zlib.crc32(item.name.encode())) for own in cases.values())
    return {item for own in shuffled if len(own) >= _MANY_CASES for item in own[1::3] + own[2::3]}


def pytest_collection_modifyitems(config, items):
    is_elsewhere = config.getoption("--device") or config.getoption("--fill-cache")

    def is_wanted(item):
        if item.get_closest_marker("full") and not config.getoption("--full"):
            return False
        if item.get_closest_marker("sampled") and not config.getoption("--full") and not _is_in_sample(item):
            return False
        if is_elsewhere:
            return _PLACES & set(item.fixturenames)
        return not item.get_closest_marker("gpu")

    unwanted = {item for item in items if not is_wanted(item)}
    if not (is_elsewhere or config.getoption("--full")):
        unwanted |= _left_to_the_whole_sweep([item for item in items if item not in unwanted])
    config.hook.pytest_deselected(items=[item for item in items if item in unwanted])
    items[:] = [item for item in items if item not in unwanted]


@pytest.fixture
def full(request):
    return request.config.getoption("--full")
