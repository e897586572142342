"""Fill in the payloads under mlir/."""

from functools import cache
from typing import Any

import jinja2

from wavesmith.files import shipped


@cache
def _environment() -> jinja2.Environment:
    # Jinja's usual delimiters all occur in MLIR.
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(shipped("mlir")),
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
    return _environment().get_template(name).render(parameters)
