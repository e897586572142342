"""Fill transform scripts in, and join them into the one library that IREE takes."""

from collections.abc import Mapping
from dataclasses import dataclass
from string import Template

from wavesmith.codegen.templates import render
from wavesmith.compiler import ir
from wavesmith.errors import CompileError, suggest
from wavesmith.schedules import Script
from wavesmith.targets import Target

ENTRY = "__kernel_config"


@dataclass(frozen=True)
class Use:
    """A script, with its parameters for one dispatch."""

    dispatch: str
    script: Script
    parameters: Mapping[str, str]

    def filled(self) -> str:
        for name in parameters_of(self.script):
            if name not in self.parameters:
                raise CompileError(f"{self.script.label}: unknown parameter ${name}; {suggest(name, self.parameters)}")
        if f"@{ENTRY}" not in self.script.text:
            raise CompileError(f"{self.script.label} has no sequence named @{ENTRY}, so nothing in it would run")
        return _Template(self.script.text).safe_substitute(self.parameters)


class _Template(Template):
    # Upper case only: exported programs have names such as main$async.
    idpattern = "(?-i:[A-Z][A-Z_0-9]*)"


def facts_of(target: Target) -> dict[str, str]:
    """The parameters that a script has on any dispatch."""
    facts = {"TARGET": target.name, "DRIVER": target.driver, "WAVE": target.wave_size, "DIES": target.dies}
    facts |= {"COMPUTE_UNITS": target.compute_units, "LDS_BYTES": target.lds_bytes}
    facts["PROCESSOR"] = "cpu" if target.driver == "cpu" else "gpu"
    return {name: str(value) for name, value in facts.items()}


def parameters_of(script: Script) -> list[str]:
    code = "\n".join(line.partition("//")[0] for line in script.text.splitlines())
    return _Template(code).get_identifiers()


def string_literal(text: str) -> str:
    """MLIR's spelling of any string."""
    return '"' + "".join(chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:02X}" for b in text.encode()) + '"'


def join(uses: list[Use]) -> str:
    """Each filled script becomes a nested module, and the entry point picks one by the dispatch's name."""
    modules = []
    for number, use in enumerate(uses):
        # Its lines keep their numbers, so that an error still points into the script.
        module = ir.parse(use.filled(), use.script.label)
        with module.context:
            module.attributes["sym_name"] = ir.bindings().StringAttr.get(f"script{number}")
        text = module.get_asm(enable_debug_info=True, use_local_scope=True, print_generic_op_form=True)
        text = text.replace(f"loc({string_literal(use.script.label)}:", f"loc({string_literal(use.script.name)}:")
        modules.append(text.replace(f'"{ENTRY}"', '"entry"'))
    return render("library.mlir", names=[string_literal(use.dispatch) for use in uses], modules=modules)
