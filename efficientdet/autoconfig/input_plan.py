"""The planner's choice of the input size and the tile size: which rules of `input_size` apply to which run."""

from typing import NamedTuple

from efficientdet.autoconfig.fingerprint import Fingerprint
from efficientdet.autoconfig.input_size import (
    SMALL_SIDE,
    WARNING_SIDE,
    View,
    choose_tile,
    choose_view,
    pixels_per_image,
    without_padding,
)
from efficientdet.config.parsers import AUTO
from efficientdet.config.recipes import RECIPES
from efficientdet.config.settings import Settings
from efficientdet.model.spec import ModelSpec

GIVEN = "it was given"
_FITTED = "the model's resolution, in the shape of the images"
_MIN_RESOLUTION_IN_OLD_SHAPE = 0.7  # relative to a square. 4:3 images have 0.75 in a 16:9 input.


class InputChoice(NamedTuple):
    """A view, with the reason for each of its parts."""

    view: View
    size_reason: str
    tile_reason: str


def choose_input(fingerprint: Fingerprint, settings: Settings, spec: ModelSpec) -> InputChoice:
    """Choose the view of a new run. The arguments are those of `make_plan`."""
    start = _starting_choice(settings, spec)
    choice = start
    is_open = settings.image_size is None and RECIPES[settings.recipe].autoconfig
    may_resize = is_open or settings.image_size == AUTO
    if may_resize and _has_fixed_input_size(spec):
        choice = choice._replace(size_reason=f"the backbone {spec.backbone} has a fixed input size")
        may_resize = False
    if is_open and settings.tile is None and _outgrows_tile(fingerprint, spec):
        reason = "the objects are too large for the checkpoint's tiles"
        choice = choice._replace(view=View(spec.image_size, None), tile_reason=reason)
    if settings.tile == AUTO:
        choice = _with_auto_tile(fingerprint, choice, max(spec.image_size) if may_resize else min(spec.image_size))
    if may_resize and (settings.image_size == AUTO or not _keeps_shape(fingerprint, choice.view, spec)):
        view = without_padding(fingerprint, choice.view.square())
        choice = choice._replace(view=view, size_reason=_FITTED)
    if may_resize and is_open and settings.tile is None and not _keeps_resolution(fingerprint, choice.view, spec):
        choice = _with_visible_objects(fingerprint, choice, settings)
    return _with_cost(fingerprint, choice, start.view)


def _starting_choice(settings: Settings, spec: ModelSpec) -> InputChoice:
    size_reason = "the model's own" if _has_standard_input(spec) else "the checkpoint's"
    tile_reason = "the checkpoint's" if spec.tile else "the network sees whole images"
    return InputChoice(
        View(spec.image_size, spec.tile),
        size_reason if settings.image_size is None else GIVEN,
        tile_reason if settings.tile is None else GIVEN,
    )


def _with_auto_tile(fingerprint: Fingerprint, choice: InputChoice, input_side: int) -> InputChoice:
    tile = choose_tile(fingerprint, input_side)
    reason = "the largest in which the objects are not too small"
    if tile is None:
        reason = "tiles would not show the objects much larger than whole images do"
    return choice._replace(view=View(choice.view.size, tile), tile_reason=reason)


def _with_visible_objects(fingerprint: Fingerprint, choice: InputChoice, settings: Settings) -> InputChoice:
    view = choose_view(fingerprint, choice.view)
    side = fingerprint.small_side(*choice.view)
    cause = "at {}x{}, the small objects would shrink to {:.3g} pixels".format(*choice.view.size, side)
    if view.tile == choice.view.tile:
        return choice if view == choice.view else choice._replace(view=view, size_reason=cause)
    if settings.cache == "none":
        return choice._replace(tile_reason="tiles would help, but they need the cache that --cache none turns off")
    return InputChoice(view, choice.size_reason if view.size == choice.view.size else _FITTED, cause)


def _with_cost(fingerprint: Fingerprint, choice: InputChoice, start: View) -> InputChoice:
    factor = pixels_per_image(fingerprint, choice.view) / pixels_per_image(fingerprint, start)
    cost = f"An image takes about {factor:.{2 if factor < 1 else 1}f} times as long"
    if choice.view.tile != start.tile:
        return choice._replace(tile_reason=f"{choice.tile_reason}. {cost}, and --tile {start.tile or 0} overrides this")
    if choice.view.size != start.size:
        flag = "--image_size {}x{}".format(*start.size)
        return choice._replace(size_reason=f"{choice.size_reason}. {cost}, and {flag} overrides this")
    return choice


def _outgrows_tile(fingerprint: Fingerprint, spec: ModelSpec) -> bool:
    """A checkpoint's tiles would cut even the small objects into pieces, while whole images show them well."""
    is_cut = spec.tile is not None and fingerprint.small_side() > spec.tile
    return is_cut and fingerprint.small_side(spec.image_size) >= SMALL_SIDE


def _keeps_shape(fingerprint: Fingerprint, view: View, spec: ModelSpec) -> bool:
    """An input that was chosen for a checkpoint stays, for the programs that feed it, while the new images fit it."""
    in_square = fingerprint.small_side(*view.square())
    return not _has_standard_input(spec) and fingerprint.small_side(*view) >= _MIN_RESOLUTION_IN_OLD_SHAPE * in_square


def _keeps_resolution(fingerprint: Fingerprint, view: View, spec: ModelSpec) -> bool:
    """A checkpoint has learned the resolution that was chosen for it, so only a great need changes that."""
    was_chosen = spec.tile is not None or max(spec.image_size) != spec.size.image_size
    return was_chosen and fingerprint.small_side(*view) >= WARNING_SIDE


def _has_standard_input(spec: ModelSpec) -> bool:
    return spec.image_size == (spec.size.image_size, spec.size.image_size)


def _has_fixed_input_size(spec: ModelSpec) -> bool:
    if spec.backbone == spec.size.backbone:
        return False
    from efficientdet.model.backbone import pretrained_config  # It imports torch, which `check` does not need.

    return getattr(pretrained_config(spec.backbone), "fixed_input_size", False)
