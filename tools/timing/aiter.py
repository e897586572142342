"""How AITER launches its hand-written products, and what each should give. The kernels come from a checkout."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

import wavesmith as ws

_SLOT = 16  # bytes from one argument to the next
_THREADS = 256
_SEMAPHORES = 1024
BF16 = ml_dtypes.bfloat16


class Launch(NamedTuple):
    grid: tuple[int, int, int]
    slots: list[Any]
    out: Any
    expected: Any


def _shuffled(weights: Any) -> Any:
    """Bytes, in blocks of 16 rows by 16."""
    rows, depth = weights.shape
    return np.ascontiguousarray(weights.reshape(rows // 16, 16, depth // 16, 16).transpose(0, 2, 1, 3))


def _shuffled_scales(scales: Any) -> Any:
    padded = np.pad(scales, [(0, -len(scales) % 256), (0, -scales.shape[1] % 8)], constant_values=127)
    rows, blocks = padded.shape
    tiles = padded.reshape(rows // 32, 2, 16, blocks // 8, 2, 4).transpose(0, 3, 5, 2, 4, 1)
    return np.ascontiguousarray(tiles).reshape(rows, blocks)


def _fp4_values(codes: Any, scales: Any) -> Any:
    pairs = np.stack([codes & 15, codes >> 4], -1).reshape(len(codes), -1)
    return pairs.view(ml_dtypes.float4_e2m1fn).astype(float) * 2.0 ** (scales.repeat(32, 1) - 127.0)


@dataclass(frozen=True)
class Kernel:
    checkout: Path
    path: str  # as the table of times has it

    @property
    def target(self) -> str:
        return self.path.split("/")[1]

    @property
    def family(self) -> str:
        return self.path.split("/")[2].partition("gemm")[0]

    @property
    def tile(self) -> tuple[int, int]:
        rows, columns = re.findall(r"_(\d+)x(\d+)(?=[_.][a-z])", self.path)[-1]
        return int(rows), int(columns)

    def launch(self, m: int, n: int, k: int, split: int, random: np.random.Generator | None = None) -> Launch:
        """Without `random` the arrays are zeros, which take no memory, and nothing is expected."""

        def drawn(low: int, high: int, dtype: Any, *shape: int) -> Any:
            return random.integers(low, high, shape).astype(dtype) if random else np.zeros(shape, dtype)

        down, across = -(-m // self.tile[0]), -(-n // self.tile[1])
        out, one, zero = np.zeros((m, n), BF16), np.float32(1), np.float32(0)
        if self.family == "bf16":
            a, b = drawn(-2, 3, BF16, m, k), drawn(-2, 3, BF16, n, k)
            strides = [2 * n, 0, 2 * n, 0, 2 * k, 0, 2 * k, 0]
            slots = [out, None, a, b, one, zero, *strides, m, n, k, split, 1, None, 0, np.zeros(_SEMAPHORES, np.uint32)]
            return Launch((across, down, split), slots, out, random and a.astype(float) @ b.astype(float).T)
        if self.family == "f4":
            a, b = drawn(0, 256, np.uint8, m, k // 2), drawn(0, 256, np.uint8, n, k // 2)
            scales = [drawn(126, 129, np.uint8, rows, k // 32) for rows in (m, n)]
            expected = random and _fp4_values(a, scales[0]) @ _fp4_values(b, scales[1]).T
            scale_a, scale_b = map(_shuffled_scales, scales)
            out = np.zeros((m + -m % 32, n), BF16)
            slots = [out, None, a, _shuffled(b) if random else b, one, zero, 0, 0, n, 0, k, 0, k, 0, m, n, k]
            slots += [scale_a, scale_b, scale_a.shape[1], 0, scale_b.shape[1], 0, split]
            return Launch((across, down, 2**split), slots, out[:m], expected)
        small = ml_dtypes.float8_e4m3fn if self.target == "gfx950" else ml_dtypes.float8_e4m3fnuz
        a, b = (drawn(-2, 3, np.int8 if self.family == "i8" else small, rows, k) for rows in (m, n))
        if self.family == "i8":
            scale_a, scale_b, sizes = drawn(1, 3, np.float32, m, 1), drawn(1, 3, np.float32, n, 1), []
            spread = scale_a, scale_b
        else:
            scale_a, scale_b = drawn(1, 3, np.float32, k // 128, m), drawn(1, 3, np.float32, n // 128, k // 128)
            spread = random and (scale_a.T.repeat(128, 1), scale_b.repeat(128, 0).repeat(128, 1))
            sizes = [m, n // 128, k // 128]
        slots = [out, a, _shuffled(b) if random else b, scale_a, scale_b, np.zeros(n, np.float32), m, n, k, k, k, 2 * n]
        expected = random and (a.astype(float) * spread[0]) @ (b.astype(float) * spread[1]).T
        return Launch((across * split, down, 1), [*slots, split, *sizes], out, expected)

    def run(self, device: ws.SimulatedDevice, launch: Launch) -> None:
        code = self.checkout / self.path
        by_offset = {_SLOT * position: value for position, value in enumerate(launch.slots)}
        values = [by_offset.get(each.offset, 0) for each in device.find_kernel(code).explicit_arguments]
        device.launch(code, launch.grid, _THREADS, values)

    def check(self, split: int, ignore: tuple[str, ...] = ()) -> None:
        """On two tiles each way, of which those below are ragged."""
        launch = self.launch(self.tile[0] + 16, 2 * self.tile[1], 1024 * max(1, split), split, np.random.default_rng(0))
        self.run(ws.SimulatedDevice(self.target, ignore=ignore), launch)
        error = np.abs(launch.out.astype(float) - launch.expected).max() / np.abs(launch.expected).max()
        if not error < 2**-7 * max(1, split):  # some round towards zero, and each part of K rounds
            raise AssertionError(f"{self.path} is off by {error:.2g} of its largest result")
