"""A plain table of row-major M, N and K, with or without a header."""

import csv
import re
import unicodedata
from functools import lru_cache

from wavesmith.dtypes import find_dtype
from wavesmith.errors import SpecError
from wavesmith.tuning.logs.shapes import Call, Operands, Unusable

_DELIMITERS = ",;\t| "
_COLUMNS = ("m", "n", "k", "batch", "count", "dtype", "out_dtype", "layout")
_OTHER_NAMES = {"b": "batch", "batch_count": "batch", "calls": "count", "weight": "count", "type": "dtype"}
_MAY_BE_HEADER = re.compile(r"\bk\b", re.IGNORECASE)
_GROUPED = re.compile(r"[1-9]\d{0,2}(?:[.,'\s]\d{3})+")


def _cells(line: str, delimiter: str) -> list[str]:
    if '"' not in line:
        return line.split(None if delimiter == " " else delimiter)
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        raise Unusable("it is not a row of a table") from None


def header_of(line: str) -> tuple[str, list[str]] | None:
    """The delimiter and the columns' names, if the line names M, N and K."""
    for delimiter in _DELIMITERS if _MAY_BE_HEADER.search(line) and len(line) < 10_000 else "":
        names = [cell.strip("# \t\xa0\r\n").lower().replace(" ", "_") for cell in _cells(line, delimiter)]
        if {"m", "n", "k"} <= set(names):
            return delimiter, [_OTHER_NAMES.get(name, name) for name in names]
    return None


def _whole(cell: str) -> int:
    """Sizes are whole, so 4.096 can only be 4096. But 4.000 may be 4, and 1.43E+04 has lost digits."""
    text = unicodedata.normalize("NFKC", cell).strip().removeprefix("'").removeprefix("+")
    if re.fullmatch(r"\d{1,3}[.,]000", text):
        raise Unusable("a number's separator may mark thousands or decimals; write it in digits alone")
    if _GROUPED.fullmatch(text):
        text = re.sub(r"\D", "", text)
    elif match := re.fullmatch(r"(\d+)[.,]0*", text):
        text = match[1]
    elif match := re.fullmatch(r"(\d)(?:[.,](\d+))?[eE]\+?(\d{1,2})", text):
        digits, length = match[1] + (match[2] or ""), int(match[3]) + 1
        if len(digits) < length:
            raise Unusable("a number with an exponent may have been rounded; write it in digits alone")
        text = text if digits[length:].strip("0") else digits[:length]
    if not text.isdecimal() or len(text) > 18:
        raise Unusable("a size or count is missing or not a whole number")
    return int(text)


@lru_cache(maxsize=1024)
def operands_of(dtype: str, out_dtype: str, layout: str) -> Operands:
    dtype, out_dtype, layout = (unicodedata.normalize("NFKC", cell).strip(" .") for cell in (dtype, out_dtype, layout))
    layout = layout.strip().lower()
    if not re.fullmatch("[nt]{2}", layout):
        raise Unusable("the layout is not nn, nt, tn or tt")
    try:
        given = find_dtype(dtype.strip())
        usual = "i32" if given.name == "i8" else "bf16" if given.is_fp8 else given.name
        return Operands(given.name, given.name, find_dtype(out_dtype.strip() or usual).name, layout)
    except SpecError:
        raise Unusable(f"wavesmith has no GEMM of {f'{dtype} {out_dtype}'.strip()[:30]!r}") from None


class Table:
    def __init__(self, header: tuple[str, list[str]] | None, usual: Operands) -> None:
        self._delimiter, self._names = header or ("", ["m", "n", "k"])
        self._usual = usual
        self._places = [self._names.index(name) if name in self._names else len(self._names) for name in _COLUMNS]
        self.ignored = [name for name in self._names if name and name not in _COLUMNS]
        if blas := [name for name in self.ignored if "trans" in name]:
            raise SpecError(
                f"a column named {blas[0]} suggests column-major sizes; give row-major M, N and K, and a layout column"
            )
        for name in _COLUMNS:
            if self._names.count(name) > 1:
                raise SpecError(f"two columns give the {name}")

    def read_line(self, line: str) -> Call:
        if line.startswith("#"):
            raise Unusable("it is a comment")
        delimiter = self._delimiter or next((each for each in ";\t,x" if each in line), " ")
        cells, width = _cells(line.rstrip("\r\n"), delimiter), len(self._names)
        if len(cells) > width and "".join(cells[width:]).strip():
            raise Unusable(f"it has more than {width} columns" + ("" if self._delimiter else ", and no header"))
        cells += [""] * (width + 1 - len(cells))
        m, n, k, batch, count, dtype, out_dtype, layout = [cells[place] for place in self._places]
        numbers = [m, n, k, batch.strip() or "1", count.strip() or "1"]
        try:
            sizes = [int(cell) if cell.isdecimal() and len(cell) < 19 else _whole(cell) for cell in numbers]
        except Unusable:
            if header_of(line):
                raise Unusable("it is the header") from None
            raise
        return operands_of(dtype.strip() or self._usual.a, out_dtype, layout.strip() or self._usual.layout), *sizes  # type: ignore[return-value]
