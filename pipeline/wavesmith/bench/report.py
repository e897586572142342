"""One file that says what a machine is, whether the kernels are right on it, and how fast they are."""

import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from wavesmith.runtime.devices import gpus

_KERNELS = Path(__file__).with_name("report_kernels.toml")
_TIMEOUT = 1800  # seconds for each command


def _run(words: Sequence[str], folder: str) -> tuple[str, str]:
    """What a command printed, and how it failed. It has its own process, so that a GPU's fault ends only that."""
    command = [sys.executable, "-u", "-m", "wavesmith", *words]
    try:
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=_TIMEOUT)
        printed, failure = done.stdout, f"exit status {done.returncode}" if done.returncode else ""
    except subprocess.TimeoutExpired as error:
        printed, failure = error.stdout or b"", f"stopped after {_TIMEOUT} s"
    text = printed.decode(errors="replace").replace(f"{folder}/", "").replace(str(Path.home()) + "/", "~/")
    return text.rstrip(), failure


def write_report(path: Path, suites: Sequence[str], only: str | None) -> list[str]:
    """Each part is written as it ends. Gives the titles of those that failed."""
    devices = [*gpus("hip"), *gpus("cuda")] if only in (None, "gpu") else []
    targets = ",".join(dict.fromkeys(device.target.name for device in devices)) or "cpu"
    failed = []
    with path.open("w", encoding="utf-8") as file, tempfile.TemporaryDirectory() as folder:
        file.write("# wavesmith report\n")
        bundle = f"{folder}/kernels.wsb"
        parts = {
            "The machine": ["doctor"],
            f"Compiling for {targets}": ["compile", str(_KERNELS), "--target", targets, "-o", bundle],
            "Verifying": ["verify", bundle],
            **{
                f"Timing {name}": ["bench", name, "--may-skip-all", *["--only", only or ""] * bool(only)]
                for name in suites
            },
        }
        for title, words in parts.items():
            print(title, file=sys.stderr, flush=True)
            text, failure = _run(words, folder)
            indented = "".join(f"    {line}\n" for line in text.splitlines())
            file.write(f"\n## {title}{f': FAILED, {failure}' if failure else ''}\n\n{indented}")
            file.flush()
            failed += [title] * bool(failure)
    return failed
