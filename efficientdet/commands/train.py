"""The flags of `train` and `tune`, and the check of their paths. The function `train` is in training/api.py."""

import os
from collections.abc import Callable
from pathlib import Path

from efficientdet.commands import flags
from efficientdet.config.model_paths import open_weights
from efficientdet.config.project import TrainRequest
from efficientdet.config.settings import OPTIONS, Settings, as_paths

SETTING_FLAGS = [flags.setting(key) for key in OPTIONS]


def check_paths(request: TrainRequest, find_resumed: Callable[[Settings], Path | None]) -> None:
    """Raise InputError if a path in `request` is wrong. `find_resumed` returns the saved run or search, if any."""
    from efficientdet.data.index.build import require_data
    from efficientdet.data.media import require_source

    settings = request.settings
    # Under torchrun or srun, only rank 0 needs the checkpoints, and it reports a problem to the other ranks.
    is_launched = any(os.environ.get(name, "1") != "1" for name in ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS"))
    is_resumed = bool(settings.resume) and (is_launched or find_resumed(settings) is not None)
    is_new = not is_resumed and str(settings.load_weights) != "last"
    if is_new or "data" in request.flag_keys:  # A resumed run knows its dataset.
        require_data(settings)
    if is_new and not is_launched:
        for file in (*as_paths(settings.load_weights), *as_paths(settings.teacher)):
            open_weights(file).close()
    for path in as_paths(settings.unlabeled) if is_new else ():
        require_source(path)
