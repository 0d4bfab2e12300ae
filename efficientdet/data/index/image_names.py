"""What file names say about where images come from: copies of one original, its slices, and numbered sequences."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from efficientdet.data.index.file_listing import normalize_path, stem_key

ROBOFLOW_SUFFIX = re.compile(r"(_(jpe?g|png|bmp|webp|tiff?))*\.rf\.\w+$")
_RANDOM_ID = re.compile(r"(?<![0-9a-z])(?=\d*[a-f])[0-9a-f]{8,}(-[0-9a-f]{4}){0,3}(-[0-9a-f]{12})?(?![0-9a-z])")
_AUGMENTATION = (
    r"(aug|augment(ed|ation)?|[hv]?flip(ped)?[-_]?(lr|ud|h|v)?|mirror(ed)?|rot|rotated?|blur(red)?|noisy?|noise"
    r"|bright(ness)?|contrast|copy)([-_ ]?\d{1,4})?"
)
_AUGMENTED = re.compile(rf"^{_AUGMENTATION}[-_ ]+|[-_ .]+{_AUGMENTATION}$")
_SLICED = re.compile(
    r"__[\d.]+__\d+___\d+$"  # DOTA's toolkit
    r"|[-_](tile|slice|patch|crop|chip)([-_]{1,2}[a-z]{0,3}\d+|\d+)+$"
    r"|[-_](x_?\d+[-_]?y_?\d+|y_?\d+[-_]?x_?\d+|r(ow)?_?\d+[-_]?c(ol)?_?\d+)$"
)
_CORNERS = re.compile(r"_(\d{1,6})_(\d{1,6})_(\d{1,6})_(\d{1,6})$")  # SAHI: left, top, right, bottom
_CELL = re.compile(r"(.+?)[-_]+(\d{1,6})(?:[-_]+|x)(\d{1,6})")
_VIDEO_WORD = re.compile(r"(?<![a-z])(frames?|frm|video|vid|clip|seq|sequence|mp4|m4v|mov|avi|mkv|webm|mts)(?![a-z])")
_TIMESTAMP = re.compile(r"(?<!\d)((?:19|20)\d\d)[-_.]?(\d\d)[-_.]?(\d\d)\D{0,4}(\d\d)\D?(\d\d)\D?(\d\d)")
_NUMBER = re.compile(r"([0-9]{1,18})")
_MIN_SLICE_SIDE = 16
_MAX_AUGMENTATIONS = 8  # in one name


def original_stem(name: str) -> str:
    """Return the stem of the file `name` without what an upload to Roboflow or Label Studio adds."""
    return re.sub(r"^[0-9a-f]{8}-(?=.)", "", ROBOFLOW_SUFFIX.sub("", stem_key(name)))


def find_originals(names: Sequence[str]) -> list[str]:
    """Return a key for each file in `names`. The augmented copies and the slices of one image share it."""
    stems = list(map(_stem, names))
    originals = _without_cells([_without_changes(stem) for stem in stems])
    unchanged = Counter(stem for stem, original in zip(stems, originals, strict=True) if stem == original)
    # If several folders have a 0001.jpg, those are different images.
    return [
        f"{posixpath.dirname(name)}/{original}" if unchanged[original] > 1 else original
        for name, original in zip(names, originals, strict=True)
    ]


def find_sequences(names: Sequence[str]) -> tuple[list[int], list[str]]:
    """Return the indices of the files `names` in natural order, and the name of each file's sequence.

    That is its path with # for the counter, as in day1/frame_#.
    """
    ids = Counter(match[0] for name in names for match in _RANDOM_ID.finditer(_stem(name)))
    pieces = []
    for name in names:
        # An id that several files share names their video. One that a single file has says nothing.
        stem = _RANDOM_ID.sub(lambda match: match[0] if ids[match[0]] > 1 else "", ROBOFLOW_SUFFIX.sub("", _stem(name)))
        pieces.append([normalize_path(posixpath.dirname(name)) + "/", *_NUMBER.split(stem)])
    varying: dict[tuple[str, ...], set[int]] = defaultdict(set)
    examples: dict[tuple[str, ...], list[str]] = {}
    templates = [(each[0], *each[1::2]) for each in pieces]
    for template, each in zip(templates, pieces, strict=True):
        example = examples.setdefault(template, each)
        varying[template].update(position for position in range(2, len(each), 2) if each[position] != example[position])
    sequences = []
    for template, each in zip(templates, pieces, strict=True):
        counter = max(varying[template], default=None)
        sequences.append("".join("#" if position == counter else piece for position, piece in enumerate(each)))
    keys = [
        (_with_numbers(_NUMBER.split(each[0])), template[1:], _with_numbers(each[1:]), name)
        for template, each, name in zip(templates, pieces, names, strict=True)
    ]
    return sorted(range(len(names)), key=keys.__getitem__), sequences


def is_named_as_video(sequence: str) -> bool:
    """Return whether the name of a `sequence` from `find_sequences` says that its images are frames."""
    return "#" in sequence and _VIDEO_WORD.search("/".join(sequence.split("/")[-2:])) is not None


def _stem(name: str) -> str:
    """A date with its time becomes one number, so that it counts as a frame number does."""
    return _TIMESTAMP.sub(lambda match: "".join(match.groups()), stem_key(name))


def _with_numbers(pieces: Sequence[str]) -> list[str | int]:
    """`pieces` are text and digits in turn."""
    return [int(piece) if position % 2 else piece for position, piece in enumerate(pieces)]


def _without_changes(stem: str) -> str:
    original = ROBOFLOW_SUFFIX.sub("", stem)
    for _ in range(_MAX_AUGMENTATIONS):
        original, count = _AUGMENTED.subn("", original)
        if not count:
            break
    if corners := _CORNERS.search(original):
        left, top, right, bottom = map(int, corners.groups())
        shorter, longer = sorted((right - left, bottom - top))
        if shorter >= _MIN_SLICE_SIDE and longer <= 4 * shorter:
            original = original[: corners.start()]
    return _SLICED.sub("", original) or stem


def _without_cells(stems: list[str]) -> list[str]:
    """Remove two final numbers where they form the same full grid for several images, as rows and columns do."""
    matches = [_CELL.fullmatch(stem) for stem in stems]
    grids: dict[str, set[tuple[str, str]]] = defaultdict(set)
    for match in filter(None, matches):
        grids[match[1]].add((match[2], match[3]))
    sliced = set()
    for image, cells in grids.items():
        shorter, longer = sorted(len(set(axis)) for axis in zip(*cells, strict=True))
        if shorter > 1 and longer <= 4 * shorter and len(cells) > 0.7 * shorter * longer:
            sliced.add(image)
    return [
        match[1] if match and len(sliced) > 1 and match[1] in sliced else stem
        for stem, match in zip(stems, matches, strict=True)
    ]
