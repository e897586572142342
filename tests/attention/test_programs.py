"""Attention as models export it, with a dynamic length, takes our kernel."""

import numpy as np
import pytest
import torch
from iree.compiler.extras.fx_importer import FxImporter
from torch.nn.functional import scaled_dot_product_attention as attend

from exported import from_text
from wavesmith.runtime.devices import find_device
from wavesmith.runtime.loading import Kernels

LENGTH = torch.export.Dim("length", min=2, max=9999)
BY_HEAD, BY_TOKEN = (2, 4, LENGTH, 64), (2, LENGTH, 4, 64)


def swapped(x):
    return x.transpose(1, 2)


def repeated(x):
    """As transformers gives each head its keys."""
    return swapped(x)[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2)


LAYERS = {
    "grouped heads by token": (
        lambda q, k, v, mask: swapped(attend(swapped(q), repeated(k), repeated(v), mask)).flatten(2),
        [BY_TOKEN, *[(2, LENGTH, 2, 64)] * 2, (2, 1, LENGTH, LENGTH)],
    ),
    "a mask of bools": (lambda q, k, v, mask: attend(q, k, v, mask > -1), [*[BY_HEAD] * 3, (1, 1, LENGTH, LENGTH)]),
    "ops before and after": (lambda q, k, v: attend(q * 0.5, k, v + 1) * q.sigmoid(), [BY_HEAD] * 3),
    "slices of one array": (
        lambda x: swapped(attend(*map(swapped, x.unbind(2)), is_causal=True)).flatten(2),
        [(2, LENGTH, 3, 4, 64)],
    ),
    "one query": (lambda q, k, v: attend(q, k, v), [(2, 4, 1, 64), BY_HEAD, BY_HEAD]),
}


def inputs(shapes, length):
    generator = torch.Generator().manual_seed(length)
    return [torch.randn([length if n is LENGTH else n for n in each], generator=generator).half() for each in shapes]


def as_mlir(layer, shapes):
    module = torch.nn.Module()
    module.forward = lambda *arrays: layer(*arrays)
    dynamic = tuple({axis: n for axis, n in enumerate(each) if n is LENGTH} for each in shapes)
    importer = FxImporter()
    importer.import_frozen_program(torch.export.export(module, tuple(inputs(shapes, 40)), dynamic_shapes=(dynamic,)))
    return str(importer.module)


def _cases():
    for number, name in enumerate(LAYERS):
        for device in ("sim:gfx1201", "sim:gfx942", "cpu"):
            yield pytest.param(name, device, marks=[pytest.mark.full] * ((number, device) != (0, "sim:gfx1201")))


def check(name, device):
    layer, shapes = LAYERS[name]
    bundle = from_text(as_mlir(layer, shapes), find_device(device).target.name)
    assert [each.reason for each in bundle.manifest.modules[0].dispatches if "attention" in each.name] == [""]
    (kernel,) = Kernels(bundle, device).values()
    for length in (3, 135):
        arrays = inputs(shapes, length)
        wanted = layer(*(each.float() for each in arrays))
        np.testing.assert_allclose(kernel(*(each.numpy() for each in arrays)), wanted, atol=5e-3)


@pytest.mark.parametrize("name, device", list(_cases()))
def test_an_exported_layer(name, device):
    check(name, device)


@pytest.mark.gpu
@pytest.mark.parametrize("name", LAYERS)
def test_an_exported_layer_on_a_gpu(real_place, name):
    check(name, real_place.name)
