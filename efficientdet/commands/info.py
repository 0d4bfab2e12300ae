"""`efficientdet.info`, the function of the command `info`."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from efficientdet.commands import flags
from efficientdet.commands.arguments import parse_arguments
from efficientdet.commands.result import Result
from efficientdet.common.console import format_list
from efficientdet.config.model_paths import BEST, LAST, bundled_model, export_format, open_weights
from efficientdet.config.settings import SIZE_KEYS, Settings
from efficientdet.errors import InputError

FLAGS = [
    flags.weights_flag("The same as FILE."),
    *(flag for flag in flags.MODEL_FLAGS if flag.name in SIZE_KEYS),
    flags.THIRD_PARTY_PROJECT_FLAG,
]


@dataclass(frozen=True, repr=False, eq=False)
class InfoResult(Result):
    """The result of `info`. `to_dict()` has every fact.

    Attributes:
        text: What the command prints.
    """

    text: str

    def __repr__(self) -> str:
        return self.text


def info(weights: str | os.PathLike[str], **keywords: Any) -> InfoResult:
    """Describe a model without running it.

    Args:
        weights: A checkpoint, a run folder or an export.
        **keywords: `project` or `model`, for a checkpoint of YAED or effdet.
    """
    args = parse_arguments(FLAGS, keywords, weights=weights)
    if args.weights is None:
        raise InputError("Give a checkpoint, a run folder or an export, as in `efficientdet info best.pth`.")
    is_folder = os.path.isdir(args.weights)  # noqa: PTH112  (Path.is_dir raises on a long name)
    path = _model_in(args.weights) if is_folder else args.weights
    open_weights(path).close()

    from efficientdet.model_info.text import format_info

    if export_format(path):
        from efficientdet.model_info.exports import describe_export

        document = describe_export(path)
    else:
        from efficientdet.model_info.checkpoints import describe_checkpoint, describe_run

        document = describe_checkpoint(path, Settings(**args.values))
        if is_folder and path.name == BEST:
            document["run"] = describe_run(args.weights)
    return InfoResult(document, format_info(document))


def _model_in(folder: Path) -> Path:
    """A run's best.pth, or its last.pth before the first validation, or a bundle's model, or else the only model."""
    try:
        models = {file.name: file for file in sorted(folder.iterdir()) if export_format(file) or file.suffix == ".pth"}
    except OSError as error:
        raise InputError(f"{folder}: cannot be read ({error.strerror}).") from error
    for name in (BEST, LAST):
        if name in models:
            return models[name]
    bundled = bundled_model(folder)
    if bundled is not None:
        return bundled
    if not models:
        raise InputError(f"{folder} holds no model. Give a checkpoint, an export, or the run folder with {BEST}.")
    if len(models) > 1:
        raise InputError(f"{folder} holds several models: {format_list(models)}. Give one of them.")
    return next(iter(models.values()))
