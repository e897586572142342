"""`hipblaslt-bench` commands, as hipBLASLt logs them under HIPBLASLT_LOG_MASK=32."""

import re
from functools import lru_cache

from wavesmith.tuning.logs.shapes import Call, Operands, Unusable

MARK = "hipblaslt-bench"
_TYPES = {
    **{f"{name}_r": name for name in ("f64", "f32", "f16", "bf16", "i8", "i32")},
    "f8_r": "f8e4m3fn",
    "f8_fnuz_r": "f8e4m3fnuz",
    "bf8_r": "f8e5m2",
    "bf8_fnuz_r": "f8e5m2fnuz",
}
# A logged command starts with its sizes and strides. All that follows them is the same on many lines.
_AS_LOGGED = re.compile(r" --api_method \w+ -m (\d+) -n (\d+) -k (\d+) --lda [^A-Z.]* --alpha ", re.ASCII)
_LONG_FORMS = {"--sizem": "-m", "--sizen": "-n", "--sizek": "-k", "--precision": "-r"}


def read_line(line: str) -> Call:
    before, mark, command = line.partition(MARK)
    before = before.strip()
    if not mark:
        raise Unusable(f"it is not a {MARK} command")
    if before.startswith("#"):
        raise Unusable("it is a comment")
    if f"{MARK} -" in command:
        raise Unusable("two commands ran into one line")
    if logged := _AS_LOGGED.match(command):
        sizes, rest = logged.groups(), "--api_method c " + command[logged.end() :]
    else:
        sizes, rest = tuple(_flags(command).get(flag, "") for flag in ("-m", "-n", "-k")), command
    operands, batch = _describe(rest)
    calls = _whole(before) if before.isdecimal() else 1  # as `sort | uniq -c` leaves it
    # The library is column-major: it multiplies the transposes, in the other order.
    return operands, _whole(sizes[1]), _whole(sizes[0]), _whole(sizes[2]), batch, calls


def _whole(text: str) -> int:
    if not text.isdecimal() or len(text) > 18:
        raise Unusable("-m, -n, -k or --batch_count is missing or not a whole number")
    return int(text)


def _flags(command: str) -> dict[str, str]:
    """Each word, and the one after it. Flags vary between versions, and some take no value."""
    words = [_LONG_FORMS.get(word, word) for word in re.findall(r"""[^\s="']+""", command)]
    return dict(zip(words, [*words[1:], ""], strict=False))


@lru_cache(maxsize=4096)
def _describe(command: str) -> tuple[Operands, int]:
    flags = _flags(command)
    if "--grouped_gemm" in flags:
        raise Unusable("it is a grouped GEMM")
    if command.rstrip().endswith("\\"):
        raise Unusable("the command goes on in the next line; put it on one")
    if "--api_method" in flags and not (flags.get("--d_type") or flags.get("-r")):
        raise Unusable("the command is cut short")
    names = [flags.get(f"--{operand}_type", flags.get("-r", "f16_r")).lower() for operand in "bad"]
    layout = (flags.get("--transB", "N") + flags.get("--transA", "N")).upper().replace("C", "T")
    for name in names:
        if name not in _TYPES:
            raise Unusable(f"wavesmith has no GEMM of {name[:20]!r}")
    if not re.fullmatch("[NT]{2}", layout):
        raise Unusable("--transA or --transB is not N or T")
    a, b, out = (_TYPES[name] for name in names)
    return Operands(a, b, out, layout.lower()), _whole(flags.get("--batch_count", "1"))
