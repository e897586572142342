from cli.conftest import wavesmith

__all__ = ["wavesmith"]
