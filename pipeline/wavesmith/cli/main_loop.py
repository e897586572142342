"""A dispatch's main loop, as `wavesmith inspect` prints it."""

import textwrap

from wavesmith.isa.main_loop import LETTERS, MainLoop

_COLUMNS = 120


def _widths(counts: dict[int, int]) -> str:
    return ", ".join(f"{count}x{width}B" for width, count in sorted(counts.items(), reverse=True)) or "none"


def main_loop_lines(dispatch: str, loop: MainLoop) -> list[str]:
    names = {name: name for name in LETTERS} | ({} if loop.has_matrix_instructions else {"matrix": "multiply-add"})
    work = f"{names['matrix']} instruction"
    facts = {
        "mix": ", ".join(f"{count} {names[name]} ({LETTERS[name]})" for name, count in loop.mix.items() if count),
        "order": loop.order,
        "loads": f"global {_widths(loop.global_load_widths)}; LDS {_widths(loop.lds_read_widths)}",
        "runs": f"up to {loop.longest_load_run} global and {loop.longest_lds_read_run} LDS loads between two {work}s",
        "moves": f"{loop.accumulator_moves} of accumulators",
    }
    lines = [f"    {dispatch}: main loop of {loop.instructions}, {loop.instructions_per_matrix:.2f} for each {work}"]
    for label, text in facts.items():
        lines += textwrap.wrap(text, _COLUMNS, initial_indent=f"      {label:7}", subsequent_indent=" " * 13)
    return lines
