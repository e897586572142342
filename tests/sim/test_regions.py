import itertools

import numpy as np
import pytest

from wavesmith.errors import ArgumentError
from wavesmith.sim import Region
from wavesmith.sim.regions import Footprint
from wavesmith.sim.state.intervals import IntervalSet


@pytest.mark.parametrize("seed", range(4))
def test_a_footprint_is_exactly_the_bytes_of_the_elements(seed):
    random = np.random.default_rng(seed)
    for _ in range(100):
        rank = random.integers(0, 4)
        shape, strides = random.integers(1, 5, rank).tolist(), random.integers(-30, 30, rank).tolist()
        region = Region("view", 1000, int(random.choice([1, 2, 4])), tuple(shape), tuple(strides))
        elements = [1000 + int(np.dot(index, strides)) for index in itertools.product(*map(range, shape))]
        owned = sorted({start + byte for start in elements for byte in range(region.itemsize)})
        footprint = Footprint(region)
        addresses = np.arange(600, 1400)

        inside, numbers = footprint.locate(addresses, 1)
        assert addresses[inside].tolist() == owned, region
        assert numbers[inside].tolist() == list(range(footprint.size)), region
        assert [footprint.address_of(number) for number in range(footprint.size)] == owned, region
        wide = addresses[footprint.locate(addresses, 3)[0]]
        assert np.isin(wide[:, None] + np.arange(3), owned).all(), region


def test_an_interval_set_agrees_with_a_bitmap():
    random = np.random.default_rng(0)
    intervals, bitmap = IntervalSet(), np.zeros(500, bool)
    for size in random.integers(1, 8, 40):
        starts = random.integers(0, 480, 5)
        intervals.add(starts, size)
        bitmap[starts[:, None] + np.arange(size)] = True
        assert (len(intervals), intervals.first_missing()) == (bitmap.sum(), bitmap.argmin())
        np.testing.assert_array_equal(intervals.covers(np.arange(499), 2), bitmap[:-1] & bitmap[1:])


def test_a_region_that_contradicts_itself_is_refused():
    with pytest.raises(ArgumentError, match="not writable"):
        Region.of("out", np.zeros(4), must_write=True)
    with pytest.raises(ArgumentError, match="strides"):
        Region("out", 64, 4, (2, 2), (4,))
    with pytest.raises(ArgumentError, match="read-only"):
        Region.of("out", np.frombuffer(b"1234", np.uint8), writable=True)
