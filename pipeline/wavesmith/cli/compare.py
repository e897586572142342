"""Run a Hugging Face language model with and without wavesmith: agreement, speed, and what was taken."""

import argparse
import importlib.util
import json
from dataclasses import asdict
from pathlib import Path

from wavesmith.cli.text import table
from wavesmith.errors import SpecError
from wavesmith.files import check_outputs
from wavesmith.ops.ahead_of_time import RECORDING, record


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a name on the Hugging Face hub, or a folder")
    add("--prompt", default="The quickest way to add two large arrays is", help="the text that it reads")
    add("--tokens", type=int, default=16, help="how many it generates (default: %(default)s)")
    add("--dtype", choices=("f32", "bf16", "f16"), help="default: bf16 on a GPU, and f32 on the CPU")
    add("--device", help="cpu, hip:N, cuda:N or sim:<gfx target> (default: PyTorch's GPU, if it has one)")
    add("--nf4", action="store_true", help="load it in NF4, and compare the bitsandbytes backend, not torch.compile")
    add("--matmul", choices=("faster", "always", "never"), default="faster", help="which matmuls torch.compile takes")
    add("--record", type=Path, metavar="FILE", help="write the kernels that it needed as a kernel list")
    add("--json", action="store_true", help="print the figures as JSON")


def run(options: argparse.Namespace) -> int:
    if options.tokens < 1:
        raise SpecError("--tokens must be at least 1")
    if options.record:
        check_outputs([(options.record, RECORDING)])
    for package in ("torch", "transformers", *("accelerate", "bitsandbytes") * options.nf4):
        if not importlib.util.find_spec(package):
            raise SpecError(f"this needs {package}: pip install 'wavesmith[models{',bitsandbytes' * options.nf4}]'")
    from wavesmith.bench.comparison import compare

    found = compare(
        options.model, options.prompt, options.tokens, options.dtype, options.device, options.nf4, options.matmul
    )
    if options.record:
        record(options.record)
    if options.json:
        print(json.dumps({**asdict(found), "agrees": found.agrees}, indent=2))
        return int(not found.agrees)
    print(f"{options.model} in {found.dtype}{' and NF4' * options.nf4}, on {found.device}\n")
    speeds = [
        (name, f"{theirs * 1e3:.1f} ms", f"{ours * 1e3:.1f} ms", f"{theirs / ours:.2f}x")
        for name, (theirs, ours) in found.seconds.items()
    ]
    print(
        table([("", "without", "with wavesmith", "speed"), *speeds]) if speeds else "A simulator's time means nothing."
    )
    print(f"\nThe first run took {found.first_seconds:.1f} s, with its compiles.")
    verdict = "agree" if found.agrees else "DO NOT AGREE"
    print(
        f"The outputs {verdict}: they differ by {found.error:.1e} of their size, and rounding allows {found.limit:.1e}."
    )
    if found.texts:
        same = found.texts[0] == found.texts[1]
        print(f"The greedy text is the same: {found.texts[0]!r}" if same else "The greedy text differs:")
        if not same:
            print(f"  without  {found.texts[0]!r}\n  with     {found.texts[1]!r}")
    print(f"\n{found.taken}")
    return int(not found.agrees)
