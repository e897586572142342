"""A program's weights: those inside its module, and those that it loads by name from a parameter file."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import iree.runtime as rt
import numpy as np

from wavesmith import forks
from wavesmith.bundle.manifest import VMFB, Bundle, Module, Parameter
from wavesmith.bundle.plan import Weight
from wavesmith.dtypes import BY_LONG_NAME, DTYPES, DType
from wavesmith.errors import ArgumentError, suggest
from wavesmith.files import user_path
from wavesmith.runtime import arrays
from wavesmith.runtime.views import HOST

File = str | os.PathLike[str]
Parameters = File | Sequence[File] | Mapping[str, Any]
_SUFFIXES = (".irpa", ".safetensors", ".gguf")


class _Entry(NamedTuple):
    data: Any  # flat bytes
    dtype: DType | None = None  # where the file says
    shape: tuple[int, ...] | None = None


class Weights:
    """One for each loaded bundle. Launchers keep what they have set up from it in `prepared`."""

    def __init__(self, parameters: Parameters | None = None) -> None:
        self.prepared: dict[Any, Any] = {}
        self.lock = forks.new_lock()
        self._entries: dict[str, _Entry] = {}
        self._files: list[Any] = []  # they own the mapped memory
        if isinstance(parameters, Mapping):
            self._entries = {name: _from_array(name, array) for name, array in parameters.items()}
        elif parameters is not None:
            for path in [parameters] if isinstance(parameters, str | os.PathLike) else parameters:
                self._read(user_path(path))

    def __getstate__(self) -> dict[str, Any]:
        """A copy prepares for itself: what is prepared holds this process's driver handles."""
        return {"_entries": self._entries}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(vars(Weights()), **state)

    def _read(self, path: Path) -> None:
        if path.suffix.lower() not in _SUFFIXES:
            raise ArgumentError(f"{path} is not a parameter file; those end in {', '.join(_SUFFIXES)}")
        if not path.is_file():
            raise ArgumentError(f"cannot read {path}: it is not a file")
        index = rt.ParameterIndex()
        try:
            index.load(str(path), format=path.suffix.lower()[1:])
        except (RuntimeError, ValueError, IndexError, NotImplementedError) as error:
            cause = "".join(str(error).split("; ")[1:2]) or error  # IREE's messages start with a source location
            raise ArgumentError(f"{path} is truncated or damaged: {cause}") from None
        self._files.append(index)
        described = _safetensors_header(path) if path.suffix.lower() == ".safetensors" else {}
        for key, entry in index.items():
            if key in self._entries:
                raise ArgumentError(f"{path} holds {key!r}, and so does an earlier parameter file")
            pattern = np.frombuffer(entry.splat_pattern, np.uint8) if entry.is_splat else None
            data = np.frombuffer(entry.file_view, np.uint8) if pattern is None else np.resize(pattern, entry.length)
            kind, _, text = bytes(entry.metadata).partition(b":")
            try:
                facts = dict(json.loads(text)) if kind == b"PYTORCH" else described.get(key, {})
            except (ValueError, TypeError, RecursionError) as error:
                raise ArgumentError(f"{path} has a damaged description of {key!r}: {error}") from None
            dtype = str(facts.get("dtype")).lower()
            shape = tuple(facts["shape"]) if "shape" in facts else None
            self._entries[key] = _Entry(data, DTYPES.get(dtype) or BY_LONG_NAME.get(dtype), shape)

    def named(self, module: Module) -> dict[str, Any]:
        """The bytes of each parameter that the module loads, by SCOPE::KEY."""
        return {parameter.name: self._checked(parameter) for parameter in module.parameters}

    def _checked(self, parameter: Parameter) -> Any:
        key = parameter.name.partition("::")[2]
        entry = self._entries.get(parameter.name) or self._entries.get(key)
        if not self._entries:
            raise ArgumentError(f"the program loads {key!r} from a parameter file; pass parameters= or --parameters")
        if entry is None:
            raise ArgumentError(f"the parameters lack {key!r}; {suggest(key, self._entries)}"[:300])
        dtype, shape = DTYPES[parameter.dtype], tuple(n for n in parameter.shape or () if isinstance(n, int))
        has_type = entry.dtype is None or entry.dtype.mlir == dtype.mlir
        if not has_type or entry.shape not in (None, shape) or entry.data.size != math.prod(shape) * dtype.size:
            found = f"{entry.dtype}{list(entry.shape or ())}" if entry.dtype else f"{entry.data.size:,} bytes"
            raise ArgumentError(f"the program takes {dtype}{list(shape)} for the parameter {key!r}, but got {found}")
        return entry.data

    def contents(self, bundle: Bundle, module: Module) -> list[Any]:
        """The bytes of each of the module's weights, or None for one that its setup computes."""
        named, vmfb = self.named(module), np.frombuffer(bundle.files[module.name + VMFB], np.uint8)

        def whole(weight: Weight) -> Any:
            return named[weight.parameter] if weight.constant is None else vmfb[module.constants[weight.constant][0] :]

        return [
            None if each.is_computed else whole(each)[each.start : each.start + each.length] for each in module.weights
        ]

    def providers(self, module: Module) -> list[Any]:
        """The parameters, as IREE's runtime takes them."""
        indices: dict[str, Any] = {}
        for name, data in self.named(module).items():
            scope, _, key = name.partition("::")
            indices.setdefault(scope, rt.ParameterIndex()).add_buffer(key, data)
        return [index.create_provider(scope) for scope, index in indices.items()]


def _safetensors_header(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        return dict(json.loads(file.read(int.from_bytes(file.read(8), "little"))))


def _from_array(name: str, value: Any) -> _Entry:
    (array,) = arrays.adopt([name], [value.detach() if hasattr(value, "detach") else value], None)
    if type(array) in arrays.SCALAR_TYPES or (view := arrays.view_of(array)).device != HOST:
        raise ArgumentError(f"the parameter {name!r} must be an array on the host")
    copy = arrays.empty_on_host(view.dtype, view.shape)
    copy[...] = arrays.as_numpy(array)
    return _Entry(copy.reshape(-1).view(np.uint8), view.dtype, view.shape)
