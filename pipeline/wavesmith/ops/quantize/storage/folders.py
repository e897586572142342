"""A model on disk: one safetensors file, or a folder of them."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from statistics import mode
from typing import Any

from wavesmith.errors import ArgumentError
from wavesmith.ops.quantize.spec import VALUE_TYPES
from wavesmith.ops.quantize.storage.tensor_files import SUFFIX, Stored, read_header

CONFIG, INDEX, SINGLE = "config.json", "model.safetensors.index.json", "model.safetensors"
RECORD = ".wavesmith.json"  # in a folder that we wrote: the digest of each of its files
# The same weights again. Any other file may be needed, such as an adapter, a voice or a subfolder's small layer.
_COPIES = (
    *("model*.safetensors*", "model*.pt", "model*.pth", "pytorch_model*", "*consolidated*.safetensors*"),
    *("*consolidated*.pth", "*.h5", "*.msgpack", "*.ot", "*.gguf", "*.onnx", "*.onnx?data*", "*.tflite"),
)


@dataclass(frozen=True)
class Model:
    path: Path
    tensors: dict[str, Stored]
    shards: dict[Path, dict[str, str]]  # each file's metadata
    config: dict[str, Any] | None

    @property
    def stated_dtype(self) -> str | None:
        parts = [each for each in (self.config, (self.config or {}).get("text_config")) if isinstance(each, dict)]
        return next((str(each[key]) for each in parts for key in ("dtype", "torch_dtype") if each.get(key)), None)

    @property
    def dtype(self) -> str:
        """PyTorch's name for the type that the model runs in: its config's, or else that of most of its matrices."""
        slots = [each.slot for each in self.tensors.values()]
        found = [slot.dtype.long_name for slot in slots if slot.dtype in VALUE_TYPES and len(slot.shape) == 2]
        return self.stated_dtype or mode(found or ["float32"])

    @property
    def files(self) -> list[Path]:
        return [*self.shards, *(_files_under(self.path) if self.path.is_dir() else ())]

    @property
    def companions(self) -> dict[str, Path]:
        """A folder's tokenizer, licence and the like, by their place in it."""
        files = {path.relative_to(self.path).as_posix(): path for path in self.files if path not in self.shards}
        patterns = (CONFIG, RECORD, *_COPIES)
        return {name: path for name, path in files.items() if not any(fnmatchcase(name, each) for each in patterns)}


def _files_under(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Leaves out hidden folders, earlier outputs, and links that lead back up."""
    above = (*above, folder.resolve())
    for path in sorted(folder.iterdir()):
        if path.is_file():
            yield path
        elif not path.is_dir() or path.name.startswith(".") or (path / RECORD).exists():
            continue
        elif not any(each.is_relative_to(path.resolve()) for each in above):
            yield from _files_under(path, above)


def read_json(data: bytes, label: object) -> dict[str, Any]:
    try:
        document = json.loads(data)  # from bytes, it sees through a byte order mark
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"{label} is not JSON: {error}") from None
    if not isinstance(document, dict):
        raise ArgumentError(f"{label} must hold a JSON object")
    return document


def _listed_shards(index: Path) -> dict[str, str]:
    """The file of each tensor."""
    names = read_json(index.read_bytes(), index).get("weight_map")
    if not isinstance(names, dict) or not all(isinstance(n, str) and Path(n).name == n for n in names.values()):
        raise ArgumentError(f"{index} must have a weight_map that names files in its own folder")
    return names


def read_headers(files: Iterable[Path]) -> tuple[dict[str, Stored], dict[Path, dict[str, str]]]:
    """The tensors of all, and each one's metadata."""
    tensors: dict[str, Stored] = {}
    shards = {}
    for file in files:
        found, shards[file] = read_header(file)
        for name in found.keys() & tensors.keys():
            raise ArgumentError(f"{name} is in both {tensors[name].path} and {file}")
        tensors |= found
    return tensors, shards


def open_model(path: Path) -> Model:
    files, listed, config, start = [path], {}, None, None
    if path.is_dir():
        if (path / CONFIG).exists():
            config = read_json((path / CONFIG).read_bytes(), path / CONFIG)
        # In the order that transformers looks. An output has the usual names, so its config does without this key.
        named = Path(str((config or {}).pop("transformers_weights", None) or SINGLE)).name
        start = next((path / name for name in (named, SINGLE, INDEX) if (path / name).is_file()), None)
        files = [start] if start else sorted(path.glob(f"*{SUFFIX}"))
        if start and start.suffix == ".json":
            listed = _listed_shards(start)
            files = [path / name for name in sorted(set(listed.values()))]
        for name in (name for name, file in listed.items() if not (path / file).exists()):
            raise ArgumentError(f"{start} lists {name}, but there is no {listed[name]}")
        if not files:
            raise ArgumentError(f"{path} holds no {SUFFIX} file")
    tensors, shards = read_headers(files)
    for name in listed.keys() - tensors.keys():
        raise ArgumentError(f"{start} lists {name}, but {listed[name]} does not hold it")
    return Model(path, tensors, shards, config)
