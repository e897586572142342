"""Run one test on any device: tensors are made on the host, and each keeps its view when it moves."""

from dataclasses import dataclass

import pytest
import torch


@dataclass(frozen=True)
class Place:
    name: str
    also_compile_for: str | None = None

    @property
    def is_gpu(self):
        return self.name.startswith(("hip", "cuda"))

    @property
    def is_simulated(self):
        return self.name.startswith("sim")

    def put(self, value):
        """A tensor with the same offset and strides, over a copy of the whole storage."""
        if not (self.is_gpu and isinstance(value, torch.Tensor)) or value.is_cuda:
            return value
        storage = value.untyped_storage().to(device=torch.device("cuda", int(self.name.partition(":")[2] or 0)))
        empty = torch.empty(0, dtype=value.dtype, device=storage.device)
        return empty.set_(storage, value.storage_offset(), value.shape, value.stride())

    def call(self, kernel, *args, **named):
        """On values that are in place already."""
        if self.also_compile_for:
            kernel.precompile(self.also_compile_for, *args, **{k: v for k, v in named.items() if k != "launcher"})
        return kernel(*args, **named, device=self.name)

    def run(self, kernel, *args, **named):
        """From host values to host results."""
        results = self.call(kernel, *map(self.put, args), **{name: self.put(value) for name, value in named.items()})
        return tuple(map(_fetched, results)) if isinstance(results, tuple) else _fetched(results)

    def require_gpu(self):
        """Call it after the kernels have been precompiled."""
        if not self.is_gpu:
            pytest.skip("needs a GPU")


def _fetched(result):
    return result.cpu() if isinstance(result, torch.Tensor) else result
