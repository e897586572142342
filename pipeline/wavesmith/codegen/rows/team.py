"""The threads that share a row, and how they combine their values. Every member ends with the same bits."""

from collections.abc import Sequence

from wavesmith.bundle.conventions.rows import Sharing
from wavesmith.codegen.emitter import Emitter, divide
from wavesmith.codegen.rows.vectors import Combine, Vectors, pairwise
from wavesmith.codegen.values import Value


class Team:
    """Along a row its members are neighbours. Across rows the teams are, so that a wave's loads still coalesce."""

    def __init__(self, code: Emitter, sharing: Sharing) -> None:
        self._code, self._sharing, self._rows = code, sharing, Vectors(code, sharing.rows_per_team)
        self._thread = code.thread(sharing.threads)
        self._spacing = sharing.teams if sharing.across else 1
        slow, fast = divide(self._thread, sharing.teams if sharing.across else sharing.team)
        self.member, self.number = (slow, fast) if sharing.across else (fast, slow)

    def combined(self, values: Sequence[Value], combiners: Sequence[Combine]) -> list[Value]:
        wave, extent = self._code.target.wave_size, self._spacing * self._sharing.team
        for distance in (1 << n for n in range(wave.bit_length() - 1) if self._spacing <= 1 << n < extent):
            others = [self._rows.join([self._swapped(e, distance) for e in self._rows.split(v)]) for v in values]
            values = [combine(a, b) for combine, a, b in zip(combiners, values, others, strict=True)]
        apart = max(wave, self._spacing)
        return self._through_lds(values, combiners, apart, extent // apart) if extent > apart else list(values)

    def _swapped(self, value: Value, distance: int) -> Value:
        code = self._code
        if value.bits == 64:
            halves = [self._swapped(each, distance) for each in code.elements(code.cast(value, "vector<2xi32>"))]
            return code.cast(code.vector(halves), value.type)
        return code.from_lane(value, "xor", distance)

    def _through_lds(
        self, values: Sequence[Value], combiners: Sequence[Combine], apart: int, count: int
    ) -> list[Value]:
        """Among `count` members that are `apart` threads from each other. No LDS is reused, so one barrier will do."""
        code, threads = self._code, self._sharing.threads
        if self._sharing.across:
            own, first, step, places = self._thread, divide(self._thread, apart)[1], apart, threads
        else:
            own = divide(self._thread, apart)[0]
            first, step, places = own & -count, 1, threads // apart
        sizes = [value.bits // 8 * self._rows.lanes for value in values]
        boards = [code.allocate_lds(places * size) for size in sizes]
        for value, board, size in zip(values, boards, sizes, strict=True):
            code.store(self._rows.unwrap(value), code.advance(board, own * size), min(size, 16))
        code.barrier()

        def read(board: Value, size: int, spelled: str, member: int) -> Value:
            alignment = min(16, size * (member & -member or count)) if step == 1 else min(size, 16)
            return self._rows.wrap(code.load(code.advance(board, (first + member * step) * size), spelled, alignment))

        return [
            pairwise([read(board, size, value.spelled, member) for member in range(count)], combine)
            for value, board, size, combine in zip(values, boards, sizes, combiners, strict=True)
        ]
