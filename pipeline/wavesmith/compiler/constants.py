"""Find where a vmfb keeps the weights that were inline in its source, so that a bundle need not hold them again."""

import struct

from wavesmith.compiler import ir

# Fields of IREE's BytecodeModuleDef and RodataSegmentDef, by their place in its FlatBuffers schema.
_SEGMENTS, _EMBEDDED, _EXTERNAL_OFFSET, _EXTERNAL_LENGTH = 9, 2, 3, 4
POOL = "#util.composite"


def find(vmfb: bytes, vm_stage: str) -> dict[str, tuple[int, int]]:
    """The offset and length of each pool of constants, by the text of its attribute."""
    root = ir.parse(vm_stage)
    values = [str(op.attributes["value"]) for op in ir.children(ir.children(root)[0]) if op.name == "vm.rodata"]
    places = _segments(vmfb)
    return {
        value: (offset, length)
        for value, (offset, length) in zip(values, places, strict=False)
        if len(values) == len(places) and value.startswith(f"{POOL}<{length}xi8") and values.count(value) == 1
    }


def _segments(vmfb: bytes) -> list[tuple[int, int]]:
    def read(code: str, at: int | None) -> int:
        return 0 if at is None else int(struct.unpack_from("<" + code, vmfb, at)[0])

    def follow(at: int) -> int:
        return at + read("I", at)

    def field(table: int, number: int) -> int | None:
        layout, entry = table - read("i", table), 4 + 2 * number
        offset = read("H", layout + entry) if entry < read("H", layout) else 0
        return table + offset if offset else None

    start = vmfb.index(b"IREE") - 4
    after = start + read("I", start - 4)  # larger segments follow the FlatBuffer
    listed = follow(field(follow(start), _SEGMENTS) or 0)
    places = []
    for number in range(read("I", listed)):
        segment = follow(listed + 4 + 4 * number)
        if embedded := field(segment, _EMBEDDED):
            places.append((follow(embedded) + 4, read("I", follow(embedded))))
        else:
            offset, length = (read("Q", field(segment, each)) for each in (_EXTERNAL_OFFSET, _EXTERNAL_LENGTH))
            places.append((after + offset, length))
    return places
