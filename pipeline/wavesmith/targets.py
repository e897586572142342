"""Facts about chips, read from their files. A chip's file says how it differs from the one that it is `like`."""

import os
import platform
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal

import msgspec
from numpy._core._multiarray_umath import __cpu_features__

from wavesmith.errors import DeviceError, SpecError, suggest
from wavesmith.files import check_format, read_toml, shipped, user_path

FORMAT = 1
VARIABLE = "WAVESMITH_TARGETS"
CPU_LEVELS = ("x86-64-v3", "x86-64-v4", "aarch64")


@dataclass(frozen=True)
class Target:
    """The [chip] table of a file. docs/schedules.md describes each fact."""

    name: str
    driver: Literal["hip", "cuda", "cpu"]
    wave_size: int
    generation: str = ""
    major: int = 0  # the 9 of gfx942
    products: tuple[str, ...] = ()
    iree_model: str = ""  # the nearest chip that IREE knows
    compute_units: int = 0  # of the first product, as are the next three
    gigabytes_per_second: float = 0
    teraflops: float = 0  # dense, with 16-bit operands
    gigahertz: float = 0
    dies: int = 1  # each with an L2 cache of its own
    lds_bytes: int = 0  # for one workgroup
    lds_bank_bytes: int = 128  # of all the banks together, for a wide read
    scatters_wide_lds_reads: bool = True  # the lanes that share a pass of a 16-byte read are not neighbours
    vector_registers: int = 0  # a lane's share of one SIMD, at the default wave size
    register_granule: int = 0
    waves_per_simd: int = 0
    nontemporal_load: tuple[str, ...] = ()  # the modifiers that LLVM prints
    nontemporal_store: tuple[str, ...] = ()
    matrix: Literal["", "MFMA", "WMMA"] = ""
    fp8: Literal["", "fnuz", "ocp"] = ""
    has_mx: bool = False  # a matrix instruction takes block-scaled 8 and 4-bit floats
    transposes_in_lds: bool = False
    loads_direct_to_lds: bool = False  # in loads of 16 bytes
    flushes_in_matrix_units: bool = False  # they take subnormal f16 and bf16 factors for zero
    has_inexact_matrix_sums: bool = False  # they can miss by a last bit even on small integers
    cpu_level: str = ""  # set only by a name such as cpu:x86-64-v3
    # Its file and those that it is like, the most general first, each under its name.
    files: Mapping[str, Mapping[str, Any]] = field(default_factory=dict, compare=False, repr=False)

    @property
    def needs_aligned_vectors(self) -> bool:
        """AMD GPUs and CPUs load a vector from any element's address; CUDA faults."""
        return self.driver == "cuda"

    @property
    def is_shipped(self) -> bool:
        return self.name in _SHIPPED


_SHIPPED = {path.stem: path for path in shipped("transforms/targets").glob("*.toml")}
_GENERATIONS = {path.stem: path for path in shipped("transforms/generations").glob("*.toml")}
_read_shipped = cache(read_toml)


def _target(name: str, document: Mapping[str, Any], label: object) -> Target:
    check_format(document.get("format", FORMAT), FORMAT, Path(str(label)))
    files, known = {name: document}, _GENERATIONS | _SHIPPED
    while (like := next(iter(files.values())).get("like")) is not None:
        if not isinstance(like, str) or like not in known:
            raise SpecError(f"{label}: there is no chip or generation {like!r} to be like; {suggest(str(like), known)}")
        files = {like: _read_shipped(known[like]), **files}
    for key, table in document.items():
        if key not in ("format", "like") and not isinstance(table, dict):
            raise SpecError(f"{label}: {key!r} must stand under a heading such as [chip] or [elementwise]")
    facts = {key: value for each in files.values() for key, value in each.get("chip", {}).items() if key != "products"}
    names = [each for each in Target.__dataclass_fields__ if each not in ("name", "cpu_level", "files")]
    for key in facts.keys() - set(names):
        raise SpecError(f"{label}: unknown fact {key!r}; {suggest(key, names)}")
    try:
        target = msgspec.convert({**facts, **document.get("chip", {}), "name": name}, Target)
    except msgspec.ValidationError as error:
        raise SpecError(
            f"{label}: {str(error).replace('`$.', '`')}; start from a chip or a generation with `like`"
        ) from None
    if (
        target.driver == "hip"
        and min(target.compute_units, target.gigabytes_per_second, target.teraflops, target.gigahertz) <= 0
    ):
        raise SpecError(f"{label}: [chip] needs compute_units, gigabytes_per_second, teraflops and gigahertz, above 0")
    return replace(target, files=files)


TARGETS = {name: _target(name, _read_shipped(path), path) for name, path in _SHIPPED.items()}
TARGETS = dict(sorted(TARGETS.items(), key=lambda item: (item[1].major or 99, item[1].driver == "cpu", item[0])))


def learn_target(name: str, document: Mapping[str, Any]) -> None:
    """From a bundle that was compiled for a user's chip. A file of that name comes first."""
    if name not in all_targets():
        TARGETS[name] = _target(name, document, f"the bundle's description of {name}")


def _add_file(path: Path) -> Target:
    if not re.fullmatch("gfx[0-9a-f]{3,4}", path.stem):
        raise SpecError(f"{path}: a chip's file has LLVM's name for that chip, such as gfx1153.toml")
    if path.stem in _SHIPPED:
        raise SpecError(f"{path}: {path.stem} is a target already; change its numbers with a schedule file")
    TARGETS[path.stem] = _target(path.stem, read_toml(path), path)
    return TARGETS[path.stem]


@cache
def _add_files(listed: str) -> None:
    for path in map(user_path, filter(None, listed.split(os.pathsep))):
        if not path.exists():
            raise SpecError(f"there is no {path}, which {VARIABLE} names")
        for file in sorted(path.glob("gfx*.toml")) if path.is_dir() else [path]:
            _add_file(file)


def all_targets() -> dict[str, Target]:
    """Ours, and the user's."""
    _add_files(os.environ.get(VARIABLE, ""))
    return TARGETS


def _squeeze(name: str) -> str:
    words = re.sub(r"\b(amd|nvidia|instinct|radeon|ai|pro|graphics)\b", "", name.lower())
    return re.sub(r"[\s_-]", "", words).removeprefix("rx")


def find_target(name: str) -> Target:
    """The target that a gfx name, a product name, a name from rocminfo or a chip's file stands for."""
    if name in TARGETS:
        return TARGETS[name]
    if name.lower().endswith(".toml"):
        return _add_file(user_path(name))
    chip, *features = name.strip().lower().removeprefix("amdgcn-amd-amdhsa--").split(":")
    spellings = {each.lower(): target for target in all_targets().values() for each in (target.name, *target.products)}
    target = next((target for each, target in spellings.items() if _squeeze(each) == _squeeze(chip)), None)
    if target is None:
        raise SpecError(f"unknown target {name!r}; {suggest(chip, spellings)}")
    for feature in features:
        if target.driver == "cpu" and feature in CPU_LEVELS:
            target = replace(target, cpu_level=feature)
        # Our code objects run with either setting of these two.
        elif target.driver != "hip" or not re.fullmatch(r"(sramecc|xnack)[+-]?", feature):
            known = CPU_LEVELS if target.driver == "cpu" else ("sramecc+", "sramecc-", "xnack+", "xnack-")
            raise SpecError(f"unknown feature {feature!r} in target {name!r}; {suggest(feature, known)}")
    return target


@cache
def cpu_levels() -> tuple[str, ...]:
    """The instruction sets that this machine's CPU runs, best last."""
    if platform.machine().lower() in ("aarch64", "arm64"):
        return ("aarch64",)
    if not all(__cpu_features__.get(feature) for feature in ("AVX2", "FMA3", "F16C")):
        raise DeviceError(
            f"the cpu target needs AArch64, or x86-64 with AVX2 and FMA; this {platform.machine()} is neither"
        )
    has_avx512 = all(__cpu_features__.get(f"AVX512{part}") for part in ("F", "BW", "CD", "DQ", "VL"))
    return ("x86-64-v3", "x86-64-v4") if has_avx512 else ("x86-64-v3",)


def cpu_level(target: Target) -> str:
    return (target.cpu_level or cpu_levels()[-1]) if target.driver == "cpu" else ""
