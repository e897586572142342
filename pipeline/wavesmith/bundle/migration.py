"""Describe, in today's format, the bundles of formats 1 and 2 and the vmfb files that stock IREE compiled.

Those bundles stored only a guard for each variant, and left its meaning to code for each family. This is that code.
"""

from collections.abc import Callable, Mapping
from typing import Any

from msgspec import convert, structs

from wavesmith.bundle.conventions import Array, arrays_of, flat, numbered
from wavesmith.bundle.conventions.broadcast import Views
from wavesmith.bundle.conventions.flat import Stretch, Walk
from wavesmith.bundle.conventions.matrix import Facts, PackedFacts
from wavesmith.bundle.declaration import function_kernel, read_declaration
from wavesmith.bundle.formula import Formula, formula
from wavesmith.bundle.manifest import FORMAT, Function, Kernel, Manifest, Module, Parameter, Variant, in_module
from wavesmith.bundle.scalars import Passed, as_given
from wavesmith.dtypes import DTYPES, F32
from wavesmith.targets import Target, find_target

Old = Mapping[str, Any]  # a variant, as it was stored


def upgraded(stored: Mapping[str, Any]) -> Manifest:
    modules = {each["name"]: convert(each, Module) for each in stored["modules"]}
    kernels = []
    for entry in stored["kernels"]:
        describe, rewrite = _FAMILIES[entry["family"]]
        kernel = describe(convert({**entry, "variants": []}, Kernel))
        variants, copies = list[Variant](), list[Variant]()
        for old in entry["variants"]:
            module = modules[old["module"]]
            functions = module.functions | {old["function"]: convert(old, Function)}
            modules[module.name] = structs.replace(module, functions=functions)
            if variant := rewrite(kernel, old, find_target(module.target)):
                is_copy = kernel.family == "quantize" and variant.guard["type"] == "views"
                (copies if is_copy else variants).append(structs.replace(variant, module=module.name))
        kernels.append(structs.replace(kernel, variants=tuple(variants), copies=tuple(copies)))
    return Manifest(stored["format"], stored["iree_version"], tuple(modules.values()), tuple(kernels))


def of_stock_vmfb(declarations: Mapping[str, str], targets: list[str]) -> Manifest:
    """Such a file says only what its functions take, and what its code is for."""
    functions = dict.fromkeys(declarations, Function(no_plan_reason="wavesmith did not compile it"))
    kernels = []
    for name, text in declarations.items():
        kernel = function_kernel(Kernel(name, "program", {"function": name}, *read_declaration(name, text)))
        variants = tuple(in_module(kernel, target).variants[0] for target in targets)
        kernels.append(structs.replace(kernel, variants=variants))
    return Manifest(
        FORMAT, "unknown", tuple(Module(t, t, (), (), functions=functions) for t in targets), tuple(kernels)
    )


def _changed(kernel: Kernel, changes: Mapping[str, Mapping[str, Any]], **own: Any) -> Kernel:
    """`changes` are by the parameter's name."""
    inputs = tuple(structs.replace(each, **changes.get(each.name, {})) for each in kernel.inputs)
    return structs.replace(kernel, inputs=inputs, **own)


def _scalars(kernel: Kernel) -> dict[str, Passed]:
    found = [(position, each) for position, each in enumerate(kernel.inputs) if each.is_scalar and not each.is_size]
    return {f"scalar{n}": as_given(position, each.dtype) for n, (position, each) in enumerate(found)}


def _elementwise(kernel: Kernel) -> Kernel:
    (only, *others), names = kernel.outputs, tuple(each.name for each in kernel.inputs)
    outputs = kernel.outputs if others else (structs.replace(only, reads=names),)
    items = {each.name: {"role": "flat"} for each in kernel.inputs if each.shape == ()}
    return _changed(kernel, items, outputs=outputs, fold="broadcast")


def _select(kernel: Kernel) -> Kernel:
    entry, layout = kernel.definition, kernel.definition.get("layout")
    axes, parts = entry.get("axes"), len(entry["where"]) + 1 if layout == "separate" else 1
    role = "" if entry["op"] == "cumsum" or layout == "joined" else "room"
    shape = (["count", 0], axes) if axes else (["count", 0],)
    outputs = [structs.replace(each, shape=shape, role=role) for each in kernel.outputs if each.name != "count"]
    if entry["op"] != "cumsum":
        outputs.append(Parameter("count", "i64", shape=(parts,) * (parts > 1), role="count"))
    requires = (formula(f"max(rank(0), 1) == {axes}"),) if axes else ()
    return structs.replace(kernel, outputs=tuple(outputs), requires=requires)


def _shares(entry: Mapping[str, Any]) -> dict[str, int]:
    """How many values one element of each array stands for."""
    block = entry["block_size"]
    return {"x": 1, "data": 2 if entry["format"].endswith("4") else 1, "absmax": block, "nested_absmax": 256 * block}


def _parts(entry: Mapping[str, Any], count: Formula) -> dict[str, dict[str, Any]]:
    shapes = {name: (formula(f"cdiv(count, {each})", count=count),) for name, each in _shares(entry).items()}
    shapes["data"] += (1,) * (entry["format"] in ("nf4", "fp4"))
    return {name: {"shape": shape, "role": "flat"} for name, shape in {**shapes, "nested_offset": ()}.items()}


def _quantize(kernel: Kernel) -> Kernel:
    is_inverse = kernel.inputs[-1].is_scalar
    count: Formula = ["argument", len(kernel.inputs) - 1] if is_inverse else ["count", 0]
    parts = _parts(kernel.definition, count)
    outputs = tuple(structs.replace(each, **parts[each.name]) for each in kernel.outputs)
    changes: dict[str, Any] = parts | {
        "x": {},
        "count": {"is_size": True},
        "table": {"uses": () if is_inverse else ("levels",)},
    }
    limit = flat.MAX_ELEMENTS * kernel.definition["block_size"]
    requires = [formula("n >= 0", n=count)] * is_inverse
    requires += [formula(f"n <= {limit}", n=count)] * (kernel.definition["nested"] and not is_inverse)
    return _changed(kernel, changes, outputs=outputs, requires=tuple(requires))


def _quantize_variant(kernel: Kernel, old: Old, target: Target) -> Variant | None:
    entry, function = kernel.definition, old["function"]
    if old["guard"]["type"] == "views":
        dtype = DTYPES[function.split("_")[1]]
        return convert(old["guard"], Views).variant(function, [Array("in0", 0, dtype), Array("out0", 1, dtype)], {})
    if function != entry["op"]:  # a later step of that one
        return None
    shares, arrays = _shares(entry), {each.name: each for each in arrays_of(kernel.parameters)}
    whole = {n: Stretch(each, each.formula("count(x)"), 0, shares.get(n, 0)) for n, each in arrays.items()}
    is_nesting, count = entry["nested"] and function == "quantize", whole["x"].length
    vectors = ("x", "data", *["absmax"] * is_nesting) if target.needs_aligned_vectors else ()
    test = "count(x) == 0 or (dense(x) and misalignment(x) % wanted == 0)"
    requires = tuple(each.formula(test, wanted=16 if name in vectors else 1) for name, each in arrays.items())
    if not is_nesting:
        return Variant(
            function, (flat.call_in_parts(function, list(whole.values()), count),), requires, guard=dict(old["guard"])
        )
    room, blocks, offset = Array("absmax", len(kernel.parameters), F32), whole["absmax"].length, whole["nested_offset"]
    plain = Stretch(room, blocks, 0, shares["absmax"])
    first = [plain if name == "absmax" else each for name, each in whole.items() if "nested" not in name]
    means, scratch = flat.reduction_in_rounds("mean", plain, offset, 64)
    scales = [plain.named("x"), offset, whole["absmax"].named("data"), whole["nested_absmax"].named("absmax")]
    nest = flat.call_on("nest", scales, formula("n > 0", n=count), count=blocks)
    calls = (flat.call_in_parts(function, first, count), *means, nest)
    return Variant(function, calls, requires, scratch=scratch, guard=dict(old["guard"]))


def _product(kernel: Kernel, roles: Mapping[str, Mapping[str, Any]], *requires: Formula) -> Kernel:
    spreads = kernel.definition.get("broadcast", {})
    reads = tuple(name for name, spread in spreads.items() if spread == "matrix")
    changes = {**{name: {"role": spread} for name, spread in spreads.items()}, **roles}
    outputs = (structs.replace(kernel.outputs[0], role="matrix", reads=reads),)
    return _changed(kernel, changes, outputs=outputs, fold="matrix", requires=requires)


def _gemm(kernel: Kernel) -> Kernel:
    mx, second = kernel.definition.get("format"), "b" if kernel.definition["op"] == "matmul" else "w"
    roles = {
        each.name: {"role": role}
        for each, role in zip(kernel.inputs[: 4 if mx else 2], ["a", second] * 2, strict=False)
    }
    return _product(kernel, roles, *[formula(f"size(2, -1) * {16 if mx == 'mxfp4' else 32} == size(0, -1)")] * bool(mx))


def _quantized_linear(kernel: Kernel) -> Kernel:
    n = [each.name for each in kernel.inputs].index("n")
    roles = _parts(kernel.definition, formula("argument(n) * size(0, -1)", n=n))
    roles |= {"x": {"role": "a"}, "n": {"is_size": True}}
    limits = [formula("argument(n) >= 0", n=n), formula(f"size(0, -1) <= {2**22}")]
    return _product(kernel, roles, *limits, *(["dense", position] for position in range(1, n)))


def _by(kind: type[Facts | PackedFacts]) -> Callable[[Kernel, Old, Target], Variant]:
    return lambda k, old, target: convert(old["guard"]["facts"], kind).variant(old["function"], k, _scalars(k), target)


def _elementwise_variant(kernel: Kernel, old: Old, target: Target) -> Variant:
    arrays = numbered(kernel.inputs, kernel.outputs)
    return convert(old["guard"], Views).variant(old["function"], arrays, _scalars(kernel))


def _select_variant(kernel: Kernel, old: Old, target: Target) -> Variant:
    arrays = numbered(kernel.inputs, kernel.outputs)
    return convert(old["guard"]["facts"], Walk).variant(kernel, arrays, _scalars(kernel))


_FAMILIES: dict[str, tuple[Callable[[Kernel], Kernel], Callable[[Kernel, Old, Target], Variant | None]]] = {
    "elementwise": (_elementwise, _elementwise_variant),
    "select": (_select, _select_variant),
    "quantize": (_quantize, _quantize_variant),
    "gemm": (_gemm, _by(Facts)),
    "quantized_linear": (_quantized_linear, _by(PackedFacts)),
    "program": (function_kernel, lambda kernel, old, target: kernel.variants[0]),
}
