"""Matching the names in annotations to files, for every format. Names are often not spelled as the files are."""

import base64
import os
import posixpath
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from urllib.parse import unquote

from efficientdet.data.images.image_io import IMAGE_SUFFIXES
from efficientdet.data.index.file_listing import (
    FileListing,
    files_by_folder,
    infer_split,
    normalize_path,
    stem_key,
    stem_of,
    suffix_of,
    without_suffix,
)
from efficientdet.data.index.image_names import ROBOFLOW_SUFFIX

_EXACT_MATCH = 1000  # a match score above that of any partial match
_CHANGED_STEM = -1000  # added to the score of a match by `find_changed_stems`
# Label Studio and other servers put a random id in front of the name of each file that they store.
_UPLOAD_PREFIX = re.compile(
    r"^(?:(?:[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{32})[-_]+|(?:\d{1,6}-)??[0-9a-f]{8}(?:-|__))"
)
_MAX_UPLOADS = 2  # An export may be uploaded again, to the same tool or to another.
_SEPARATOR = re.compile(r"(?<=\d)([\W_]+)(?=\d)|[\W_]+")  # The group is one between two numbers.
_UNSAFE_CHARACTER = re.compile(r"[^-\w. ]")


def find_image_files(
    listing: FileListing, names: Sequence[str], folders: Sequence[str], split: str | None, file: str = ""
) -> list[list[str]]:
    """Return the files that each name could mean: one if it is found, none if missing, and several if ambiguous.

    Args:
        listing: The files of the dataset. The results are relative to its root.
        names: The image names, as the annotations spell them.
        folders: The folders to try first, the most likely one first.
        split: train, val or test, if it is known.
        file: The annotation file, if one holds all the names.
    """
    images = set(listing.images)
    prefixes = [f"{folder}/" if folder else "" for folder in folders]
    paths = [posixpath.normpath(name.strip().replace("\\", "/")) for name in names]
    matches = [next(([prefix + path] for prefix in prefixes if prefix + path in images), []) for path in paths]
    if all(matches):
        return matches
    matcher = _FuzzyPathMatcher(listing, split, prefixes, _folders_of_other_exports(listing, file))
    scores = [_EXACT_MATCH] * len(names)
    for i, path in enumerate(paths):
        if not matches[i]:
            paths[i] = path_in_url(path)
            scores[i], matches[i] = matcher.best_match(paths[i])
    missing = [i for i, files in enumerate(matches) if not files]
    if missing:
        taken = {file for files in matches for file in files}
        changed = find_changed_stems((paths[i] for i in missing), matcher.own_images() - taken)
        for i in missing:
            for stem in changed.get(stem_key(paths[i]), ()):
                # The extension keeps a dot in the stem from being taken for one.
                suffix = suffix_of(paths[i]) if suffix_of(paths[i]) in IMAGE_SUFFIXES else ".jpg"
                score, files = matcher.best_match(posixpath.join(posixpath.dirname(paths[i]), stem + suffix))
                scores[i] = score + _CHANGED_STEM
                matches[i] += files

    # If two names match one file, the better match gets it: b/1.jpg is missing, and is not a second a/1.jpg.
    scores_by_file: dict[str, dict[str, float]] = defaultdict(dict)
    for path, files, score in zip(paths, matches, scores, strict=True):
        if len(files) == 1:
            scores_by_file[files[0]][path] = score
    for i, (path, files) in enumerate(zip(paths, matches, strict=True)):
        competitors = scores_by_file[files[0]] if len(files) == 1 and scores[i] < _EXACT_MATCH else {}
        if any(other != path and score >= scores[i] for other, score in competitors.items()):
            matches[i] = []
    return matches


def path_in_url(name: str) -> str:
    """Return `name` without the query of a URL, such as a signature. Label Studio's URLs have the path in the query."""
    path, _, query = name.partition("?")
    key, _, value = query.partition("&")[0].partition("=")
    if suffix_of(path) in IMAGE_SUFFIXES:
        return path
    if key == "d":
        return unquote(query.removeprefix("d=")).replace("\\", "/")
    if key == "fileuri" and re.fullmatch(r"(?a)([-\w]{4})*([-\w]{2,3}=*)?", unquote(value)):
        return base64.urlsafe_b64decode(unquote(value) + "==").decode(errors="replace")
    return name


def match_stems(names: Iterable[str], files: Iterable[str]) -> dict[str, str]:
    """Return the `stem_key` of the one among `files` that each of `names` means, by the name's `stem_key`.

    A name is left out if no file fits it, if several do, or if another name fits its file as well.
    """
    name_of, file_of = ({stem_key(each): each for each in group} for group in (names, files))
    changed = find_changed_stems(
        (name for key, name in name_of.items() if key not in file_of),
        (file for key, file in file_of.items() if key not in name_of),
    )
    claims = Counter(stem for stems in changed.values() for stem in stems)
    unique = {key: stems[0] for key, stems in changed.items() if len(stems) == claims[stems[0]] == 1}
    return {key: key for key in name_of if key in file_of} | unique


def find_changed_stems(names: Iterable[str], files: Iterable[str]) -> dict[str, list[str]]:
    """Return the stems of `files` that each of `names` could have had, or been given, by a tool that changes names.

    The keys and the values are those of `stem_key`. The smallest change that fits any file decides.
    """
    name_keys = _decoded_stems(names)
    file_keys = _decoded_stems(files) if name_keys else {}
    found: dict[str, list[str]] = {}
    for simplify in (str, _without_separators, _without_unsafe_characters):
        name_forms, file_forms = _by_simple_form(name_keys, simplify), _by_simple_form(file_keys, simplify)
        pairs = [(name_forms[0], file_forms[0])]
        # An upload is never undone on both sides: 20240101-gate.jpg is not 20240102-gate.jpg.
        for uploads in range(1, _MAX_UPLOADS + 1):
            pairs += (name_forms[uploads], file_forms[0]), (name_forms[0], file_forms[uploads])
        for left, right in pairs:
            for form in sorted(left.keys() & right.keys() - {""}):
                for key in left[form]:
                    found.setdefault(key, sorted(right[form])[:4])
        name_keys = {key: text for key, text in name_keys.items() if key not in found}
        if not name_keys:
            break
    return found


def _folders_of_other_exports(listing: FileListing, file: str) -> set[str]:
    """Exports that lie side by side have annotation files of one name, and often images of the same names too."""
    name = posixpath.basename(file)
    namesakes = [each for each in listing.files(".json", ".jsonl", ".xml", ".csv") if each.endswith(f"/{name}")]
    if file not in namesakes or len(namesakes) < 2:
        return set()
    depth = len(posixpath.commonprefix([each.split("/") for each in namesakes]))
    export_of = {each: "/".join(each.split("/")[: depth + 1]) for each in namesakes}
    images = files_by_folder(listing.images, export_of.values())
    if not images.pop(export_of[file]):
        return set()
    return {posixpath.dirname(image) for group in images.values() for image in group}


def _decoded_stems(names: Iterable[str]) -> dict[str, str]:
    """A name in a URL may be encoded twice, with its folders. A label file may keep an extension, as in a.jpg.txt."""
    return {stem_key(name): stem_key(unquote(unquote(stem_of(name)))) for name in names}


def _by_simple_form(stems: dict[str, str], simplify: Callable[[str], str]) -> list[dict[str, list[str]]]:
    """Group the keys of `stems` by their simplified text: as it is, before the last upload, and so on."""
    forms: list[dict[str, list[str]]] = [defaultdict(list) for _ in range(_MAX_UPLOADS + 1)]
    for key, stem in stems.items():
        text = stem
        for groups in forms:
            groups[simplify(text)].append(key)
            addition = ROBOFLOW_SUFFIX.search(text) or _UPLOAD_PREFIX.match(text)
            if not addition:
                break
            text = text[: addition.start()] + text[addition.end() :]
    return forms


def _without_separators(text: str) -> str:
    """Keep the letters without their accents, and the numbers. Two numbers stay apart: 1_23 is not 12_3."""
    if not text.isascii():
        text = "".join(each for each in unicodedata.normalize("NFKD", text) if not unicodedata.combining(each))
    return _SEPARATOR.sub(lambda separator: "_" if separator[1] else "", text)


def _without_unsafe_characters(text: str) -> str:
    """Django, and so Label Studio, deletes these even between two numbers: 7(1) becomes 71."""
    return _without_separators(_UNSAFE_CHARACTER.sub("", text))


class _FuzzyPathMatcher:
    """Finds images by the last parts of their paths, since annotations often hold the paths of another computer."""

    def __init__(self, listing: FileListing, split: str | None, prefixes: list[str], other_folders: set[str]) -> None:
        self._listing = listing
        self._prefixes = prefixes
        self._tables: dict[tuple[int, bool], dict[str, list[str]]] = {}
        split_of = {folder: infer_split(folder) for folder in {posixpath.dirname(image) for image in listing.images}}
        self._own_folders = {folder for folder in split_of if split and split_of[folder] == split}
        # A split that has its own folder must not use the 0001.jpg of another split.
        self._other_folders = other_folders | {
            each for each in split_of.keys() - self._own_folders if self._own_folders and split_of[each]
        }
        self._max_depth = 1 + max((image.count("/") for image in listing.images), default=0)

    def own_images(self) -> set[str]:
        """Return the images that are not in the folder of another split."""
        return {image for image in self._listing.images if posixpath.dirname(image) not in self._other_folders}

    def best_match(self, name: str) -> tuple[int, list[str]]:
        """Return a score and the files whose paths end most like `name`. Other extensions are tried last."""
        for with_suffix in (True, False):
            for spelling in dict.fromkeys([name, unquote(name)]):
                parts = _path_parts(spelling, with_suffix)
                for depth in range(min(len(parts), self._max_depth), 0, -1):
                    files = self._images_by_ending(depth, with_suffix).get("/".join(parts[-depth:]), [])
                    if not infer_split("/".join(parts[-depth:-1])):
                        files = [file for file in files if posixpath.dirname(file) not in self._other_folders]
                    if files:
                        return depth + self._max_depth * with_suffix, self._break_tie(files, spelling)
            for prefix in self._prefixes if with_suffix else ():
                unlisted = posixpath.normpath(posixpath.join(prefix, name))
                if os.path.isfile(self._listing.root / unlisted):  # noqa: PTH113  (Path.is_file raises on a long name)
                    return _EXACT_MATCH, [unlisted]
        return 0, []

    def _images_by_ending(self, depth: int, with_suffix: bool) -> dict[str, list[str]]:
        if (depth, with_suffix) not in self._tables:
            table = self._tables[depth, with_suffix] = defaultdict(list)
            for image in self._listing.images:
                table["/".join(_path_parts(image, with_suffix)[-depth:])].append(image)
        return self._tables[depth, with_suffix]

    def _break_tie(self, files: list[str], name: str) -> list[str]:
        """Prefer the split's own folders, then the most likely folder, then the exact spelling."""
        files = [file for file in files if posixpath.dirname(file) in self._own_folders] or files
        by_prefix = ([file for file in files if file.startswith(prefix)] for prefix in self._prefixes)
        files = next(filter(None, by_prefix), files)
        return [file for file in files if posixpath.basename(file) == posixpath.basename(name)] or files


def _path_parts(name: str, with_suffix: bool) -> list[str]:
    return normalize_path(name if with_suffix else without_suffix(name)).split("/")
