"""Turn a quantized model back into plain weights."""

import argparse
from functools import partial

from wavesmith.cli.conversion import add_shared_arguments, convert
from wavesmith.dtypes import find_dtype
from wavesmith.ops.quantize.spec import VALUE_TYPES
from wavesmith.runtime.devices import find_device


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shared_arguments(parser)
    names = ", ".join(dtype.name for dtype in VALUE_TYPES)
    parser.add_argument("--dtype", help=f"{names} (default: the type that each tensor had)")


def run(options: argparse.Namespace) -> None:
    from wavesmith.checkpoints.convert import plan_dequantize

    dtype = None if options.dtype is None else find_dtype(options.dtype)
    convert(partial(plan_dequantize, dtype=dtype, device=find_device(options.device)), options)
