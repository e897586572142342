"""What other libraries call on every import. It stands outside wavesmith so that it loads none of it unasked."""

import os
import warnings


def on_bitsandbytes_import() -> None:
    """WAVESMITH_BITSANDBYTES is 1, or the simulator that CPU tensors are to run on."""
    setting = os.environ.get("WAVESMITH_BITSANDBYTES", "").strip()
    if setting.lower() in ("", "0", "false", "no", "off"):
        return
    try:
        from wavesmith import bitsandbytes

        bitsandbytes.enable(None if setting.lower() in ("1", "true", "yes", "on") else setting)
    except Exception as error:  # anything that escaped would fail `import bitsandbytes`
        with warnings.catch_warnings(action="always"):  # and so would a warning, under -W error
            warnings.warn(f"WAVESMITH_BITSANDBYTES is set, but bitsandbytes keeps its kernels: {error}", stacklevel=2)
