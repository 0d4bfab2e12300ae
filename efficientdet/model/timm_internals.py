"""Everything that depends on timm's private modules. If a timm release moves them, only this file has to change."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from timm.models._efficientnet_blocks import InvertedResidual
from timm.models._efficientnet_blocks import SqueezeExcite as TimmSqueezeExcite

__all__ = ["InvertedResidual", "TimmSqueezeExcite", "hide_unexpected_keys_warning"]


@contextmanager
def hide_unexpected_keys_warning() -> Iterator[None]:
    """Hide timm's warning that ImageNet weights have more tensors than a backbone. They always have a classifier."""

    def keep(record: logging.LogRecord) -> bool:
        return not record.getMessage().startswith("Unexpected keys")

    logger = logging.getLogger("timm.models._builder")
    logger.addFilter(keep)
    try:
        yield
    finally:
        logger.removeFilter(keep)
