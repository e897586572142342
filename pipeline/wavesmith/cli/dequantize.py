"""Turn a model that wavesmith or bitsandbytes quantized back into plain weights."""

import argparse

from wavesmith.bundle.quantization import VALUE_TYPES
from wavesmith.cli.conversion import add_shared_arguments, convert
from wavesmith.dtypes import find_dtype
from wavesmith.runtime.devices import find_device


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shared_arguments(parser)
    names = ", ".join(dtype.name for dtype in VALUE_TYPES)
    parser.add_argument("--dtype", help=f"{names} (default: the type that each tensor had)")


def run(options: argparse.Namespace) -> None:
    from wavesmith.checkpoints.convert import plan_dequantize
    from wavesmith.checkpoints.folders import open_model

    dtype = None if options.dtype is None else find_dtype(options.dtype)
    convert(plan_dequantize(open_model(options.model), dtype, find_device(options.device)), options)
