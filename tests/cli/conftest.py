from typing import NamedTuple

import pytest

from building import ROOT
from wavesmith.cli import main


class Finished(NamedTuple):
    status: int
    out: str
    err: str

    def assert_fails_with(self, text):
        assert self.status != 0
        assert self.err.count("\n") == 1, self.err
        assert text in self.err


@pytest.fixture
def wavesmith(capsys, tmp_path, monkeypatch):
    """Runs a command in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*words):
        try:
            status = main([str(word) for word in words])
        except SystemExit as exit:
            status = exit.code
        return Finished(status, *capsys.readouterr())

    return run


@pytest.fixture
def kept():
    """A bundle from the first release: `axpy` and `staged`, for gfx942 and cpu."""
    return ROOT / "tests" / "data" / "format1" / "kernels.wsb"
