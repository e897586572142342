"""Open bundles and vmfb files, and hand out their kernels."""

import io
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from wavesmith.bundle import archive, lone_vmfb, migration
from wavesmith.bundle.manifest import VMFB, Bundle, Kernel
from wavesmith.errors import BundleError, suggest
from wavesmith.files import user_path
from wavesmith.runtime import iree_launcher
from wavesmith.runtime.binding import Bundled
from wavesmith.runtime.devices import find_device
from wavesmith.runtime.kernel import Runnable
from wavesmith.runtime.weights import Parameters, Weights

_TARGET_MARKS = (
    (rb"amdhsa-\w*-(gfx[0-9a-f]+)", None),
    (rb"cuda-nvptx-fb", "cuda"),
    (rb"(?:embedded|system)-elf-", "cpu"),
)


def read_bundle(path: Path) -> Bundle:
    """Runs nothing from the file."""
    label = str(path)
    try:
        with path.open("rb") as file:
            archive.check_size(os.fstat(file.fileno()).st_size, label)
            data = file.read(archive.MAX_BYTES)
    except OSError as error:
        raise BundleError(f"cannot read {label}: {error.strerror}") from None
    if not lone_vmfb.is_vmfb(data):
        return archive.unpack(io.BytesIO(data), label)
    return lone_vmfb.read(data, label) or _describe_bare(data, label)


def _describe_bare(vmfb: bytes, label: str) -> Bundle:
    functions = iree_launcher.reflect(vmfb, label)
    targets = [name or match[1].decode() for mark, name in _TARGET_MARKS if (match := re.search(mark, vmfb))]
    declared = {
        name: each["iree.abi.declaration"] for name, each in functions.items() if "iree.abi.declaration" in each
    }
    if not declared:
        raise BundleError(f"{label} declares the signature of none of its functions")
    manifest = migration.of_stock_vmfb(declared, targets or ["cpu"])
    return Bundle(manifest, {module.name + VMFB: vmfb for module in manifest.modules})


class UnknownKernel(BundleError, KeyError):
    __str__ = BundleError.__str__  # KeyError's would put the message in quotes


class Kernels(Mapping[str, Callable[..., Any]]):
    """A bundle's kernels, by name."""

    def __init__(
        self, bundle: Bundle, device: Any = None, label: str = "the bundle", parameters: Parameters | None = None
    ) -> None:
        self._label = label
        if device is not None:
            device = find_device(device)
            if device.target.name not in bundle.targets:
                has = ", ".join(bundle.targets)
                raise BundleError(f"{label} was compiled for {has}, not for {device.target.name}")
        self._bundle, self._device, self._weights = bundle, device, Weights(parameters)
        self._kernels = {kernel.name: kernel for kernel in bundle.manifest.kernels}
        self._opened: dict[str, Callable[..., Any]] = {}

    def describe(self, name: str) -> Kernel:
        if name not in self._kernels:
            raise UnknownKernel(f"{self._label} has no kernel {name!r}; {suggest(str(name), self._kernels)}")
        return self._kernels[name]

    def __getitem__(self, name: str) -> Callable[..., Any]:
        if name not in self._opened:
            self._opened[name] = Runnable(Bundled(self._bundle, self.describe(name), self._weights), self._device)
        return self._opened[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._kernels)

    def __len__(self) -> int:
        return len(self._kernels)


def load(path: str | os.PathLike[str], device: Any = None, parameters: Parameters | None = None) -> Kernels:
    """The kernels of a .wsb or .vmfb file. With no `device`, each call runs where its arrays are.

    `parameters` has the weights that a program loads by name: .irpa, .safetensors or .gguf files, or a dict of arrays.
    """
    return Kernels(read_bundle(user_path(path)), device, str(path), parameters)
