"""Fill in the payloads under mlir/, and the C under launcher/."""

from functools import cache
from typing import Any

from wavesmith.files import shipped


@cache
def _environment() -> Any:
    import jinja2  # a call that finds its kernel need not wait for this

    # Jinja's usual delimiters all occur in MLIR.
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader([shipped("mlir"), shipped("launcher")]),
        variable_start_string="${",
        variable_end_string="}",
        line_statement_prefix="//#",
        block_start_string="${%",
        block_end_string="%}",
        comment_start_string="${#",
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
    )


def render(name: str, /, **parameters: Any) -> str:
    return str(_environment().get_template(name).render(parameters))
