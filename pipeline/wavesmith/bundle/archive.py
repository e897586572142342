"""A bundle as the bytes of a .wsb file: a zip of its manifest, its files and their checksums."""

import hashlib
import io
import mmap
import zipfile
import zlib
from pathlib import Path
from typing import IO

import msgspec

from wavesmith.bundle import migration
from wavesmith.bundle.manifest import FORMAT, VMFB, Bundle, Manifest
from wavesmith.errors import BundleError
from wavesmith.files import FileKind
from wavesmith.targets import learn_target

MAX_BYTES = 2**31  # unpacked
_MANIFEST, _CHECKSUMS = "manifest.json", "SHA256SUMS"
CANDIDATES = "candidates.json"  # in a bundle from `wavesmith tune`


def _is_bundle(path: Path, has_candidates: bool) -> bool:
    """By the names in the zip's headers, so that a damaged bundle can be written again."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        is_ours = data[:2] == b"PK" and data[30:64].startswith(_MANIFEST.encode())
        return is_ours and has_candidates == (data.find(CANDIDATES.encode()) >= 0)


KERNEL_BUNDLE = FileKind("a bundle of kernels", lambda path: _is_bundle(path, False))
CANDIDATE_BUNDLE = FileKind("a bundle of tuning candidates", lambda path: _is_bundle(path, True))


class _Versioned(msgspec.Struct):
    format: int


def _checksums(files: dict[str, bytes]) -> list[str]:
    return [f"{hashlib.sha256(data).hexdigest()}  {name}" for name, data in files.items()]


def check_size(size: int, label: str) -> None:
    if size > MAX_BYTES:
        raise BundleError(f"{label} holds {size:,} bytes; the limit is {MAX_BYTES:,}")


def pack(bundle: Bundle) -> bytes:
    """The same bundle always gives the same bytes: no dates, no owners, a fixed order."""
    manifest = msgspec.structs.replace(bundle.manifest, format=FORMAT)
    files = {_MANIFEST: msgspec.json.encode(manifest), **dict(sorted(bundle.files.items()))}
    files[_CHECKSUMS] = "".join(line + "\n" for line in _checksums(files)).encode()
    check_size(sum(map(len, files.values())), "the bundle")
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, data in files.items():
            entry = zipfile.ZipInfo(name)
            entry.create_system, entry.external_attr = 3, 0o100644 << 16
            archive.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return packed.getvalue()


def unpack(source: IO[bytes], label: str, vmfb: bytes | None = None) -> Bundle:
    """`vmfb` is the one module's code, for an archive that was stored inside that very code."""
    try:
        with zipfile.ZipFile(source) as archive:
            entries = [entry for entry in archive.infolist() if not entry.is_dir()]
            check_size(sum(entry.file_size for entry in entries), label)
            files = {entry.filename: archive.read(entry) for entry in entries}
        if _MANIFEST not in files:
            raise BundleError(f"{label} is not a wavesmith bundle: it has no {_MANIFEST}")
        version = msgspec.json.decode(files[_MANIFEST], type=_Versioned).format
        if version > FORMAT:
            raise BundleError(f"{label} has format {version}, and this wavesmith reads up to {FORMAT}; upgrade it")
        recorded = files.pop(_CHECKSUMS, b"").decode().splitlines()
        if differing := sorted(set(recorded) ^ set(_checksums(files))):
            name = differing[0].partition("  ")[2]
            raise BundleError(f"{label} was altered or damaged: {name} does not match its checksum")
        manifest = _read_manifest(files.pop(_MANIFEST), version)
    # zipfile reports a damaged header in many ways: as encryption, an unknown method, a bad seek.
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError, msgspec.MsgspecError) as error:
        raise BundleError(f"{label} is truncated, damaged or not a bundle: {error}") from None
    for module in (module for module in manifest.modules if module.chip):
        learn_target(module.target, module.chip)
    if vmfb is not None:
        files[manifest.modules[0].name + VMFB] = vmfb
    _check_references(manifest, files, label)
    return Bundle(manifest, files)


def _read_manifest(text: bytes, version: int) -> Manifest:
    if version == FORMAT:
        return msgspec.json.decode(text, type=Manifest)
    try:
        return migration.upgraded(msgspec.json.decode(text))
    except (LookupError, TypeError, AssertionError) as error:
        raise ValueError(f"its manifest cannot be read at {error}") from None


def _check_references(manifest: Manifest, files: dict[str, bytes], label: str) -> None:
    missing = [module.name + VMFB for module in manifest.modules if module.name + VMFB not in files]
    whole = {
        (module.name, name)
        for module in manifest.modules
        for name, function in module.functions.items()
        if set(function.dispatches) <= {dispatch.name for dispatch in module.dispatches}
    }
    for variant in (variant for kernel in manifest.kernels for variant in kernel.variants + kernel.copies):
        missing += [f"the code of {c.function}" for c in variant.calls if (variant.module, c.function) not in whole]
    if missing:
        raise BundleError(f"{label} is damaged: it lacks {missing[0]}")
