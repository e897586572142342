"""Every arith and math op on one type as one compiled kernel, with a NumPy reference for each."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from sim.compiled import compile_mlir, dispatch
from wavesmith.sim import Region, Simulator
from wavesmith.targets import TARGETS

FLOATS = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}
INTEGERS = {"i8": np.int8, "i16": np.int16, "i32": np.int32, "i64": np.int64}
DTYPES = {name: np.dtype(dtype) for name, dtype in (FLOATS | INTEGERS).items()}
COUNT = 2048
THREADS = 128


@dataclass(frozen=True)
class Case:
    op: str  # $T is the vector type of the sources a, b and c, and $R that of the result
    result: str
    reference: Callable
    ulps: int = 0
    defined: Callable | None = None  # where the op has a result at all


def unsigned(a):
    return a.view(f"u{a.itemsize}")


def _in_f64(function, arity):
    return lambda *sources: function(*(source.astype(np.float64) for source in sources[:arity]))


def _float_cases(name):
    exact = {"absf": np.abs, "ceil": np.ceil, "floor": np.floor, "roundeven": np.rint, "trunc": np.trunc}
    close = {op: getattr(np, op) for op in ("sqrt", "cbrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p")}
    close |= {op: getattr(np, op) for op in ("sin", "cos", "tan", "sinh", "cosh", "tanh")}
    close |= {f"a{op}": getattr(np, f"arc{op}") for op in ("sin", "cos", "tan", "sinh", "cosh", "tanh")}
    close |= {"rsqrt": lambda a: 1 / np.sqrt(a), "erf": np.vectorize(math.erf), "erfc": np.vectorize(math.erfc)}
    binary = {"addf": np.add, "subf": np.subtract, "mulf": np.multiply, "divf": np.divide}
    # maximumf and minimumf are left out: for AMD, IREE turns them into these two, which drop NaN.
    binary |= {"maxnumf": np.fmax, "minnumf": np.fmin}
    predicates = {"oeq": np.equal, "olt": np.less, "une": np.not_equal, "uge": lambda a, b: ~(a < b)}
    cases = [Case(f"math.{op} %a : $T", name, _in_f64(function, 1)) for op, function in exact.items()]
    cases += [Case(f"math.{op} %a : $T", name, _in_f64(function, 1), 4) for op, function in close.items()]
    cases += [Case(f"arith.{op} %a, %b : $T", name, _in_f64(function, 2)) for op, function in binary.items()]
    cases += [Case(f"arith.cmpf {op}, %a, %b : $T", "i1", _in_f64(function, 2)) for op, function in predicates.items()]
    cases += [
        Case("arith.remf %a, %b : $T", name, _in_f64(np.fmod, 2)),
        Case("math.copysign %a, %b : $T", name, _in_f64(np.copysign, 2)),
        Case("math.powf %a, %b : $T", name, _in_f64(np.power, 2), 4),
        Case("math.atan2 %a, %b : $T", name, _in_f64(np.arctan2, 2), 4),
        Case("math.isfinite %a : $T", "i1", _in_f64(np.isfinite, 1)),
    ]
    for to, dtype in INTEGERS.items():
        fits = _in_f64(lambda a, dtype=dtype: np.abs(a) < np.iinfo(dtype).max, 1)
        cases.append(Case("arith.fptosi %a : $T to $R", to, _in_f64(np.trunc, 1), defined=fits))
    for to in FLOATS:
        if DTYPES[to].itemsize != DTYPES[name].itemsize:
            op = "extf" if DTYPES[to].itemsize > DTYPES[name].itemsize else "truncf"
            # f64 reaches bf16 by way of f32, in ml_dtypes and in IREE, but they need not round alike on the way.
            cases.append(
                Case(f"arith.{op} %a : $T to $R", to, _in_f64(np.positive, 1), int((name, to) == ("f64", "bf16")))
            )
    return cases


def _integer_cases(name):
    width = 8 * DTYPES[name].itemsize

    def signed_op(function):
        return lambda a, b, c: function(a, b)

    def unsigned_op(function):
        return lambda a, b, c: function(unsigned(a), unsigned(b))

    def each(function):
        return lambda a, b, c: np.array([function(int(value)) for value in unsigned(a)])

    def divides(a, b, c):
        return (b != 0) & ((b != -1) | (a != np.iinfo(a.dtype).min))

    plain = {"addi": np.add, "subi": np.subtract, "muli": np.multiply, "maxsi": np.maximum, "minsi": np.minimum}
    plain |= {"andi": np.bitwise_and, "ori": np.bitwise_or, "xori": np.bitwise_xor}
    binary = {op: signed_op(function) for op, function in plain.items()}
    binary |= {"maxui": unsigned_op(np.maximum), "minui": unsigned_op(np.minimum)}
    divisions = {"divui": unsigned_op(np.floor_divide), "remui": unsigned_op(np.remainder)}
    divisions |= {"divsi": lambda a, b, c: (a - np.fmod(a, b)) // b, "remsi": signed_op(np.fmod)}
    divisions |= {"floordivsi": signed_op(np.floor_divide)}
    shifts = {"shli": unsigned_op(np.left_shift), "shrui": unsigned_op(np.right_shift)}
    shifts |= {"shrsi": signed_op(np.right_shift)}
    unary = {"absi": lambda a, b, c: np.abs(a), "ctpop": each(int.bit_count)}
    unary |= {"ctlz": each(lambda a: width - a.bit_length())}
    unary |= {"cttz": each(lambda a: (a & -a).bit_length() - 1 if a else width)}
    predicates = {"eq": signed_op(np.equal), "slt": signed_op(np.less), "uge": unsigned_op(np.greater_equal)}
    cases = [Case(f"arith.{op} %a, %b : $T", name, function) for op, function in binary.items()]
    cases += [Case(f"arith.{op} %a, %b : $T", name, function, defined=divides) for op, function in divisions.items()]
    cases += [
        Case(f"arith.{op} %a, %b : $T", name, function, defined=lambda a, b, c: unsigned(b) < width)
        for op, function in shifts.items()
    ]
    cases += [Case(f"math.{op} %a : $T", name, function) for op, function in unary.items()]
    cases += [Case(f"arith.cmpi {op}, %a, %b : $T", "i1", function) for op, function in predicates.items()]
    for to in FLOATS:
        ulps = int(to == "bf16")  # it is rounded twice
        cases.append(Case("arith.sitofp %a : $T to $R", to, lambda a, b, c: a, ulps))
        cases.append(Case("arith.uitofp %a : $T to $R", to, lambda a, b, c: unsigned(a), ulps))
    for to in INTEGERS.keys() - {name}:
        op = "extsi" if DTYPES[to].itemsize > DTYPES[name].itemsize else "trunci"
        cases.append(Case(f"arith.{op} %a : $T to $R", to, lambda a, b, c: a))
    return sorted(cases, key=lambda case: (case.op, case.result))


def cases_of(name):
    return _float_cases(name) if name in FLOATS else _integer_cases(name)


def _kernel_source(name, width, wave_size):
    """Case k writes row k of the output, whose rows have room for the widest type."""
    sources = f"memref<3x{COUNT}x{name}>"
    lines = [f"%c{n} = arith.constant {n} : index" for n in range(3)]
    lines += [
        "%thread = gpu.thread_id x",
        "%group = stream.dispatch.workgroup.id[0] : index",
        f"%i = affine.apply affine_map<(g, t) -> ((g * {THREADS} + t) * {width})>(%group, %thread)",
        f"%sources = stream.binding.subspan %in[%c0] : !stream.binding -> {sources}",
    ]
    vector = f"vector<{width}x{name}>"
    lines += [f"%{value} = vector.load %sources[%c{n}, %i] : {sources}, {vector}" for n, value in enumerate("abc")]
    for k, case in enumerate(cases_of(name)):
        stored = "i8" if case.result == "i1" else case.result
        result = f"vector<{width}x{stored}>"
        row = f"memref<{COUNT}x{stored}, strided<[1], offset: ?>>"
        op = case.op.replace("$T", vector).replace("$R", result)
        if case.result == "i1":
            lines += [f"%flag{k} = {op}", f"%value{k} = arith.extui %flag{k} : vector<{width}xi1> to {result}"]
        else:
            lines += [f"%value{k} = {op}"]
        lines += [
            f"%offset{k} = arith.constant {k * COUNT * 8} : index",
            f"%row{k} = stream.binding.subspan %out[%offset{k}] : !stream.binding -> {row}",
            f"vector.store %value{k}, %row{k}[%i] : {row}, {result}",
        ]
    return dispatch(f"ops_{name}", ("in", "out"), "\n".join(lines), COUNT // (THREADS * width), THREADS, wave_size)


def compile_arithmetic(target_name, widths, wave_size=None):
    """`widths` gives the vector length for each type wanted."""
    wave_size = wave_size or TARGETS[target_name].wave_size
    return compile_mlir("".join(_kernel_source(name, width, wave_size) for name, width in widths.items()), target_name)


def make_sources(name, seed=0):
    """Three rows: arbitrary bits, small values, and every pair of the awkward ones."""
    random = np.random.default_rng(seed)
    dtype = DTYPES[name]
    sources = random.integers(0, 256, (3, COUNT * dtype.itemsize), np.uint8).view(dtype)
    if name in FLOATS:
        info = ml_dtypes.finfo(dtype)
        sources[np.isnan(sources)] = np.nan  # a quiet one
        small = random.standard_normal((3, COUNT // 2)) * random.choice([0.5, 4], (3, COUNT // 2))
        awkward = [0.0, 1.0, 0.5, 2.0, 3.0, np.inf, info.max, info.smallest_normal, info.smallest_subnormal]
        awkward = [np.nan, *map(float, awkward), *(-float(value) for value in awkward)]
    else:
        info = np.iinfo(dtype)
        small = random.integers(-8, 64, (3, COUNT // 2))
        small[0] = sources[0, : COUNT // 2]
        awkward = [0, 1, -1, 2, -2, 7, info.min, info.min + 1, info.max, info.max - 1]
    sources[:, : COUNT // 2] = small
    pairs = np.array(np.meshgrid(awkward, awkward)).reshape(2, -1)
    sources[:2, : pairs.shape[1]] = pairs
    return sources


def _distance_in_ulps(actual, expected):
    def position(values):
        size = (unsigned(values) & ~unsigned(np.array(-0.0, values.dtype))).astype(np.int64)
        return np.where(np.signbit(values), -size, size).astype(object)

    both_nan = np.isnan(actual) & np.isnan(expected)
    return np.where(both_nan, 0, np.abs(position(actual) - position(expected)))


@np.errstate(all="ignore")
def wrong_results(compiled, target_name, name, width):
    """Run one type's kernel, and describe each op that differs from its reference."""
    cases = cases_of(name)
    sources = make_sources(name)
    output = np.zeros((len(cases), COUNT * 8), np.uint8)
    rows = [row.view(DTYPES.get(case.result, np.int8))[:COUNT] for row, case in zip(output, cases, strict=True)]
    regions = [Region.of(case.op, row, writable=True, must_write=True) for row, case in zip(rows, cases, strict=True)]
    with Simulator(TARGETS[target_name]).call([Region.of("sources", sources), *regions]) as call:
        grid = [COUNT // (THREADS * width)]
        call.launch(compiled.kernel(f"ops_{name}"), grid, [THREADS], [sources.ctypes.data, output.ctypes.data])
    wrong = []
    for case, actual in zip(cases, rows, strict=True):
        expected = case.reference(*sources).astype(actual.dtype)
        differs = _distance_in_ulps(actual, expected) > case.ulps if case.result in FLOATS else actual != expected
        if case.defined:
            differs &= case.defined(*sources)
        if differs.any():
            at = differs.argmax()
            example = f"{sources[:2, at]} gives {actual[at]}, not {expected[at]}"
            wrong.append(f"{name} {case.op} -> {case.result}: {differs.sum()} wrong; {example}")
    return wrong
