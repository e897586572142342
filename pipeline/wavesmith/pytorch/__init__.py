"""wavesmith under PyTorch. Importing this defines torch.ops.wavesmith. See docs/pytorch.md."""

from wavesmith.pytorch import ops  # noqa: F401
from wavesmith.pytorch.reports import Report, report

__all__ = ["Report", "report"]
