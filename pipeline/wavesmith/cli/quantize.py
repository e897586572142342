"""Quantize a model's linear layers, a tensor at a time.

NF4 and FP4 are written for bitsandbytes. int4 and fp8_block are written for compressed-tensors, and cover experts too.
"""

import argparse
from functools import partial

from wavesmith.cli.conversion import add_shared_arguments, convert
from wavesmith.cli.text import items
from wavesmith.errors import SpecError
from wavesmith.ops.quantize.spec import FORMATS
from wavesmith.ops.weights.schemes import Scheme, scheme_of
from wavesmith.runtime.devices import find_device

_WRITTEN = (*FORMATS, "int4", "fp8_block")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shared_arguments(parser)
    add = parser.add_argument
    add("-f", "--format", default="nf4", help=f"{', '.join(_WRITTEN)} (default: %(default)s)")
    add("--block-size", type=int, help="values for each scale (default: 64 for nf4 and fp4, up to 128 for int4)")
    add("--nested", action="store_true", help="quantize the scales too")
    add("--skip", action="append", default=[], metavar="NAME", help="keep these tensors, such as down_proj or layers.0")
    parser.epilog = "A tensor that holds NaN or an infinity stops the run, and no output is written."


def run(options: argparse.Namespace) -> None:
    from wavesmith.checkpoints.convert import plan_quantize

    scheme = scheme_of(Scheme(format=options.format, block_size=options.block_size, nested=options.nested))
    if scheme.format not in _WRITTEN:
        raise SpecError(f"wavesmith reads {scheme.format}, but writes only {', '.join(_WRITTEN)}")
    skip, device, may_fit = items(options.skip), find_device(options.device), options.block_size is None
    convert(partial(plan_quantize, scheme=scheme, skip=skip, device=device, may_fit=may_fit), options)
