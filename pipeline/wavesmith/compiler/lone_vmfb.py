"""Turn a bundle of one module into a vmfb that describes itself."""

from msgspec import structs

from wavesmith.bundle import lone_vmfb
from wavesmith.bundle.manifest import CORRECTIONS, PAYLOAD, SCRIPT, VMFB, Bundle
from wavesmith.compiler import ir, iree
from wavesmith.compiler.build import Source, write_payload
from wavesmith.errors import CompileError


def compile_lone_vmfb(bundle: Bundle, options: iree.Options) -> bytes:
    """The description holds the machine code's text, so it takes a second compile to put it in."""
    (module,) = bundle.manifest.modules
    with iree.workspace(iree.Options(options.timeout), module.name) as folder:
        write_payload(folder, Source(module.name, bundle.files[module.name + PAYLOAD]))
        folder.write(iree.LIBRARY, bundle.files.get(module.name + SCRIPT, b""))
        folder.write(iree.CORRECTIONS, bundle.files.get(module.name + CORRECTIONS, b""))
        folder.run([*module.flags, "--compile-to=hal"])
        host = ir.parse(folder.text(iree.OUTPUT))
        describer = ir.bindings().Operation.parse(
            f"util.func public @{lone_vmfb.FUNCTION}() attributes"
            f' {{iree.reflection = {{{lone_vmfb.KEY} = "{lone_vmfb.placeholder(bundle)}"}}}} {{ util.return }}',
            context=host.context,
        )
        host.regions[0].blocks[0].append(describer)
        folder.write(iree.PAYLOAD, str(host).encode())
        folder.run([*module.flags, "--compile-from=hal"])
        vmfb = (folder.path / iree.OUTPUT).read_bytes()
    images = [bundle.code_object(module, number) for number in range(len(module.code_objects))]
    if not all(image in vmfb for image in images):
        raise CompileError("two compiles of one module gave different code; write a .wsb bundle instead")
    first = bundle.files[module.name + VMFB]
    placed = structs.replace(
        module,
        code_objects=tuple((vmfb.index(image), len(image)) for image in images),
        constants=tuple((vmfb.index(first[start : start + length]), length) for start, length in module.constants),
    )
    return lone_vmfb.describe(Bundle(structs.replace(bundle.manifest, modules=(placed,)), bundle.files), vmfb)
