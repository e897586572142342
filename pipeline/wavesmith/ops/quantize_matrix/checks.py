"""Check quantize_matrix and dequantize_matrix kernels, bit for bit."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from wavesmith.ops.checking import Mismatch, Trial, random_array
from wavesmith.ops.quantize.checks import differences
from wavesmith.ops.quantize_matrix.spec import QUANTIZE, Spec
from wavesmith.ops.weights import reference
from wavesmith.ops.weights.samples import sample_weights


def verify(trial: Trial) -> Iterator[str]:
    spec = Spec.from_entry(trial.kernel.definition["op"], trial.kernel.definition)
    scheme, block = spec.scheme, spec.scheme.block_size or 200
    for n, k in ((1, block), (scheme.block_rows + 3, 2 * block + 8), (5, block + 6), (0, block)):
        shape = (2, n, k)[not spec.is_stacked :]
        yield f"shape {shape}"
        if spec.op == QUANTIZE:
            x = random_array(trial.random, spec.dtype, shape)
            x[..., 1:2, :], x[..., 2:3, 1] = 0, np.nan
            expected, call = reference.quantize(x, scheme), partial(trial.call, x)
        else:
            parts = sample_weights(scheme, shape, trial.random, every_level=True)
            expected = {"x": reference.dequantize(parts, shape, scheme, spec.dtype)}
            call = partial(trial.call, **parts, **dict(zip(spec.size_names, shape, strict=True)))
        results = call()
        for (name, wanted), found in zip(expected.items(), results if len(expected) > 1 else [results], strict=True):
            if (wrong := differences(found.ravel(), wanted.ravel())).size:
                raise Mismatch(f"{name} is wrong in {wrong.size} of {found.size} elements, the first at {wrong[0]}")
