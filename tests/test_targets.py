import pytest

from wavesmith.errors import SpecError
from wavesmith.targets import TARGETS, find_target


@pytest.mark.parametrize(
    "name, expected",
    [
        ("gfx942", "gfx942"),
        ("GFX90A", "gfx90a"),
        ("mi300x", "gfx942"),
        ("AMD Instinct MI355X", "gfx950"),
        ("RX 9070 XT", "gfx1201"),
        ("rx-7900-xtx", "gfx1100"),
        ("Radeon AI PRO R9700", "gfx1201"),
        ("gfx942:sramecc+:xnack-", "gfx942"),
        ("amdgcn-amd-amdhsa--gfx90a:sramecc+:xnack-", "gfx90a"),
        (" CUDA ", "cuda"),
    ],
)
def test_names(name, expected):
    assert find_target(name).name == expected


def test_every_product_names_its_own_chip():
    assert all(find_target(product) is target for target in TARGETS.values() for product in target.products)


@pytest.mark.parametrize(
    "name, advice",
    [
        ("gfx943", "did you mean gfx942"),
        ("mi300", "mi300x"),
        ("gfx942:xnak+", r"did you mean xnack\+"),
        ("", "choose from"),
    ],
)
def test_an_unknown_name_gets_the_nearest(name, advice):
    with pytest.raises(SpecError, match=advice):
        find_target(name)
