"""Every format and block size gives the reference's bytes, and so the same bytes, everywhere."""

import zlib

import numpy as np
import pytest

import wavesmith as ws
from places import Place
from quantize.support import TYPES, check_round_trip, weights
from wavesmith.ops.quantize.spec import BLOCK_SIZES, FORMATS
from wavesmith.targets import TARGETS


def case(name, block, sample):
    """The types take turns. The default suite has only the sample."""
    dtype = list(TYPES)[zlib.crc32(f"{name}/{block}".encode()) % 3]
    return pytest.param(name, block, dtype, marks=() if (name, block) in sample else pytest.mark.full)


PAIRS = [(name, block) for name, form in FORMATS.items() for block in ([32] if form.is_microscaled else BLOCK_SIZES)]
SAMPLE = {("nf4", 64), ("nf4", 1024), ("fp4", 4096), ("int8", 256), ("mxfp8_e5m2", 32), ("fp8_e5m2_fnuz", 2048)}


@pytest.mark.sampled
@pytest.mark.parametrize("name, block, dtype", [case(*pair, SAMPLE) for pair in PAIRS])
def test_every_format_and_block_size(every_place, name, block, dtype):
    check_round_trip(every_place, weights(dtype, block), name, block)


@pytest.mark.parametrize("name, block, dtype", [case(*pair, {("nf4", 32), ("int8", 4096)}) for pair in PAIRS])
def test_wave64_on_rdna(name, block, dtype):
    check_round_trip(Place("sim:gfx1201"), weights(dtype, block), name, block, schedule={"wave_size": 64})


@pytest.mark.parametrize("block", [pytest.param(32, marks=pytest.mark.full), 64])
@pytest.mark.parametrize("target", [name for name, target in TARGETS.items() if target.driver == "hip"])
@pytest.mark.thinned
def test_small_blocks_run_on_every_target(target, block, full):
    for wave_size in {TARGETS[target].wave_size, *[64] * full}:
        check_round_trip(
            Place(f"sim:{target}"), weights("bf16", block), "nf4", block, schedule={"wave_size": wave_size}
        )


@pytest.mark.parametrize("wave_size", [32, 64])
def test_the_wave_size_is_the_schedules(wave_size):
    device = ws.SimulatedDevice("gfx1100")
    ws.quantize(np.ones(4096, np.float16), device=device, schedule={"wave_size": wave_size, "threads": 256})
    ((_, counters),) = device.launches
    assert counters.waves == 256 // wave_size * counters.workgroups


@pytest.mark.parametrize("seed", range(3))
def test_waves_that_share_a_block_wait_for_each_other(seed):
    device = ws.SimulatedDevice("gfx1201", order="shuffled", resident=2, seed=seed)
    x = weights("f32", 4096, seed=seed)
    np.testing.assert_array_equal(ws.quantize(x, "int8", device=device).data, ws.quantize(x, "int8").data)


@pytest.mark.sampled
@pytest.mark.parametrize("name, block, dtype", [("nf4", 64, "bf16"), ("fp4", 32, "f16"), ("int8", 32, "f32")])
def test_nested_scales(every_place, name, block, dtype):
    for blocks in (1, 65, 4100):  # one, two and three rounds of the mean
        check_round_trip(every_place, weights(dtype, block, blocks * block - 3), name, block, nested=True)


@pytest.mark.sampled
@pytest.mark.parametrize(
    "name",
    [
        name if name in ("fp4", "int8", "mxfp4", "fp8") else pytest.param(name, marks=pytest.mark.full)
        for name in FORMATS
    ],
)
def test_the_ends_of_the_range(every_place, name):
    """Scales from subnormal to the largest, with NaNs of both kinds and infinities."""
    random = np.random.default_rng(1)
    exponents = np.array([*range(-150, -95), *range(120, 129)]).repeat(4)[:, None]
    x = np.ldexp(random.uniform(-0.999, 0.999, (len(exponents), 32)) ** 5, exponents).astype(np.float32)
    special = random.standard_normal((6, 32)).astype(np.float32)
    special[0, 3], special[1, 9], special[2], special[3, ::2], special[4] = np.inf, -np.inf, np.nan, -1e-40, -0.0
    special[5].view(np.uint32)[[1, 30]] = 0x7F800001, 0xFFC00000
    with np.errstate(invalid="ignore"):
        check_round_trip(every_place, np.concatenate([x, special]), name, 32)


@pytest.mark.parametrize(
    "schedule",
    [
        {"threads": 64, "bytes_per_thread": 16, "dequantize_vectors": 1},
        {"threads": 1024, "bytes_per_thread": 128, "dequantize_vectors": 8},
        {"nontemporal_loads": True, "nontemporal_stores": True},
    ],
    ids=["least", "most", "nontemporal"],
)
@pytest.mark.parametrize("block, dtype", [pytest.param(32, "bf16", marks=pytest.mark.full), (4096, "f32")])
def test_no_schedule_changes_the_bytes(schedule, block, dtype):
    check_round_trip(Place("sim:gfx942"), weights(dtype, block), "nf4", block, schedule=schedule)
