"""A bundled layer takes any shape and view with no compiler, and verify notices when it is wrong."""

from pathlib import Path

import numpy as np
import pytest

import wavesmith as ws
from building import OPTIONS, verified
from quantized_linear.support import exact_case
from wavesmith.compiler import iree
from wavesmith.ops.checking import Mismatch
from wavesmith.ops.kernel_list import read_entry
from wavesmith.ops.quantized_linear.reference import wrong_elements
from wavesmith.ops.quantized_linear.spec import Spec
from wavesmith.runtime.loading import Kernels, read_bundle
from wavesmith.schedules import Overrides
from wavesmith.targets import TARGETS

ENTRY = {"format": "fp4", "nested": True, "dtype": "f16", "k": 256, "bias": True, "activation": "relu"}
SPEC = Spec.from_entry(ENTRY)


@pytest.fixture(scope="module")
def bundle():
    return read_entry("layer", {"op": "quantized_linear", **ENTRY}).build(TARGETS["cpu"], Overrides(), OPTIONS)


def verify(bundle, call):
    return verified(bundle, bundle.manifest.kernels[0], call)


def test_it_takes_other_shapes_and_views_with_no_compiler(bundle, monkeypatch):
    monkeypatch.setattr(iree, "find_compiler", lambda: None)
    for shape, n, step in (((2, 3, 256), 50, 1), ((7, 96), 9, 1), ((1, 33), 33, 1), ((4, 128), 5, 2)):
        inputs, _ = exact_case(SPEC, shape, n, np.random.default_rng(0))
        inputs["x"] = inputs["x"].repeat(step, axis=-1)[..., ::step]
        assert not wrong_elements(SPEC, inputs, Kernels(bundle)["layer"](**inputs)).any()


def test_its_definition_builds_the_same_kernel(bundle):
    assert Spec.from_entry(bundle.manifest.kernels[0].definition) == SPEC


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"n": 4, "bias": np.ones(4, np.float16)}, "takes 256 elements for data"),
        ({"n": 5.0}, "takes a Python int for n"),
        ({"x": np.ones((2, 128), np.float32)}, "takes an array of f16 for x"),
        ({"bias": np.ones((2, 5), np.float16)}, "takes one row for bias"),
    ],
)
def test_a_bad_call(bundle, changes, message):
    inputs, _ = exact_case(SPEC, (2, 128), 5, np.random.default_rng(0))
    with pytest.raises(ws.ArgumentError, match=message):
        Kernels(bundle)["layer"](**inputs | changes)


def test_verify_notices_one_wrong_level(bundle):
    kernel = Kernels(bundle)["layer"]
    assert verify(bundle, kernel)
    with pytest.raises(Mismatch, match="elements are wrong"):
        verify(bundle, lambda data, **rest: kernel(data=np.where(data >> 4 == 2, data + 32, data), **rest))


def test_a_stored_bundle_still_runs():
    kept = read_bundle(Path(__file__).with_name("data") / "format-1.wsb")
    assert verify(kept, Kernels(kept, "sim:gfx1201")["layer"])
