"""Quantize a model's linear layers, a tensor at a time. NF4 and FP4 load in transformers with bitsandbytes."""

import argparse
from functools import partial

from wavesmith.cli.conversion import add_shared_arguments, convert
from wavesmith.cli.text import items
from wavesmith.dtypes import F32
from wavesmith.ops.quantize.spec import FORMATS, Spec
from wavesmith.runtime.devices import find_device


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shared_arguments(parser)
    add = parser.add_argument
    add("-f", "--format", default="nf4", help=f"{', '.join(FORMATS)} (default: %(default)s)")
    add("--block-size", type=int, help="values for each scale, 32 to 4096 (default: the format's, 64 for nf4 and fp4)")
    add("--nested", action="store_true", help="quantize the scales too")
    add("--skip", action="append", default=[], metavar="NAME", help="keep these tensors, such as down_proj or layers.0")
    parser.epilog = "A tensor that holds NaN or an infinity stops the run, and no output is written."


def run(options: argparse.Namespace) -> None:
    from wavesmith.checkpoints.convert import plan_quantize

    spec = Spec.of("quantize", options.format, F32, options.block_size, options.nested, has_table=False)
    convert(partial(plan_quantize, spec=spec, skip=items(options.skip), device=find_device(options.device)), options)
