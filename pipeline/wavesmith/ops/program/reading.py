"""Have IREE cut a user's program into dispatches, and read those and what its functions take."""

from dataclasses import dataclass, replace

from wavesmith.bundle.manifest import Parameter
from wavesmith.compiler import ir, iree
from wavesmith.compiler.build import BRIEF_DUMPS, Source, write_payload
from wavesmith.compiler.corrections import Corrections, flags_for_reductions, unreliable_functions, unusual_products
from wavesmith.compiler.dispatches.source import ATTENTION, Dispatch
from wavesmith.ops.program import interface
from wavesmith.ops.program.dataflow import Dataflow
from wavesmith.targets import TARGETS, Target

# Small weights stay in memory, where a vector load can reach them, and so out of the transform library.
_FLAGS = ("--iree-flow-inline-constants-max-byte-length=1",)
_SCRIPT_PASS = "iree-codegen-materialize-user-configs"


@dataclass(frozen=True)
class Program:
    signatures: dict[str, interface.Signature]
    parameters: tuple[Parameter, ...]
    dispatches: list[Dispatch]
    flags: tuple[str, ...]
    corrections: Corrections


def read(source: Source, target: Target, options: iree.Options, is_scheduled: bool = True) -> Program:
    flags: tuple[str, ...] = _FLAGS if is_scheduled else ()
    with iree.workspace(iree.Options(options.timeout), "") as folder:
        write_payload(folder, source)
        folder.run(
            [*iree.flags_for(target), *options.flags, *BRIEF_DUMPS, "--mlir-print-local-scope", "--compile-to=input"]
        )
        written = ir.parse(folder.text(iree.OUTPUT))
        flow = Dataflow(written)
        if unreliable_functions(flow.constant_ops(), TARGETS["cpu"]):
            flags += ("--iree-opt-const-eval=false",)  # it would work them out with its own
        if is_scheduled and any(op.name == ATTENTION for op in ir.walk(written)):
            flags += ("--iree-global-opt-enable-attention-v-transpose=false",)  # our kernel takes v as it is
        corrections = Corrections(unreliable_functions(ir.walk(written), target))
        dumps = [
            *folder.correct(corrections.script(target)),
            f"--dump-compilation-phases-to={iree.DUMPS}",
            f"--mlir-print-ir-before={_SCRIPT_PASS}",
            f"--mlir-print-ir-tree-dir={iree.DUMPS}/script",
            "--mlir-print-local-scope",
        ]
        folder.run(
            [
                *iree.flags_for(target),
                *options.flags,
                *flags,
                *dumps,
                *BRIEF_DUMPS,
                "--compile-to=executable-configurations",
            ]
        )
        dispatched = ir.parse(folder.stage("executable-sources"))
        modules = folder.after_script()
    # A dump starts with a comment that names its pass.
    prepared = {
        name: "builtin." + text.partition("\n")[2].strip() for text in modules for name in ir.functions_in(text)[1]
    }
    dispatches = [
        Dispatch(op, dispatched, prepared.get(ir.symbol(op), ""))
        for op in ir.walk(dispatched)
        if op.name == "func.func" and op.regions[0].blocks
    ]
    flags += flags_for_reductions(dispatched)
    signatures = interface.signatures(source, written, dispatched, flow)
    corrections = replace(corrections, without_matrix=unusual_products(each.function for each in dispatches))
    return Program(signatures, interface.named_parameters(written, dispatched, flow), dispatches, flags, corrections)
