"""Opens a run's TensorBoard log."""

import sys
from pathlib import Path
from typing import Any


def open_tensorboard(folder: Path, first_step: int) -> Any:
    """What an earlier process logged from `first_step` on is hidden."""
    # tensorboardX imports PyTorch wherever it is installed, which takes seconds, only to name a type.
    hide_torch = "torch" not in sys.modules
    if hide_torch:
        sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        from tensorboardX import SummaryWriter
    finally:
        if hide_torch:
            del sys.modules["torch"]
    # An absolute path, since tensorboardX takes `s3:` or `gs:` at the start of a relative one for an address.
    return SummaryWriter(str(folder.resolve()), purge_step=first_step)
