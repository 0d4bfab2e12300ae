"""Finding the YOLO label file of each image."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from functools import lru_cache

from efficientdet.data.formats import dota, kitti
from efficientdet.data.formats.yolo_classes import is_class_list
from efficientdet.data.formats.yolo_paths import labels_folder
from efficientdet.data.index.file_listing import (
    FileListing,
    files_by_folder,
    infer_split,
    is_named_as_split,
    normalize_path,
    stem_key,
    without_suffix,
)
from efficientdet.data.index.name_matching import match_stems

_MAX_FILES_SNIFFED = 10


def find_label_files(listing: FileListing, images: Iterable[str] = ()) -> dict[str, str]:
    """Return the label file of each image that has one, among those of `listing` and any further `images`.

    It is in labels/ or next to the image. Only if no image has one there, it may be in any folder.
    """
    unlisted = tuple(sorted(set(images).difference(listing.images)))
    return _find_label_files(listing, unlisted, len(listing.folders))


@lru_cache(maxsize=1)  # Finding and reading each split needs the result. A listing changes only by gaining folders.
def _find_label_files(listing: FileListing, unlisted: tuple[str, ...], _num_folders: int) -> dict[str, str]:
    files = listing.files(".txt")
    if not files:
        return {}
    images = [*listing.images, *unlisted]
    found = _in_standard_places(images, files)
    if not _has_yolo_rows(listing, found):
        found = _in_any_folder(listing.images, images, files)
    return found if _has_yolo_rows(listing, found) else {}


def _in_standard_places(images: list[str], files: list[str]) -> dict[str, str]:
    by_path = {normalize_path(without_suffix(file)): file for file in files}
    found = {}
    unlabeled = defaultdict(list)
    for image in images:
        folder, stem = posixpath.split(without_suffix(image))
        paths = (normalize_path(posixpath.join(each, stem)) for each in (labels_folder(folder), folder))
        file = next(filter(None, map(by_path.get, paths)), None)
        if file:
            found[image] = file
        else:
            unlabeled[folder].append(image)
    used = set(found.values())
    unused = [file for file in files if file not in used and not is_class_list(file) and not is_named_as_split(file)]
    return found | _among_leftovers(unlabeled, unused) if unused else found


def _among_leftovers(images_of_folder: Mapping[str, list[str]], files: list[str]) -> dict[str, str]:
    """These `files` may have changed names, or lie deeper or less deep in labels/ than their images do in images/."""
    files_of_folder = defaultdict(list)
    for file in files:
        files_of_folder[posixpath.dirname(file)].append(file)
    label_folders = {folder: labels_folder(folder) for folder in images_of_folder if labels_folder(folder) != folder}
    files_below = files_by_folder(files, label_folders.values())
    found: dict[str, str] = {}
    images_below: dict[str, list[str]] = defaultdict(list)
    for folder, images in images_of_folder.items():
        in_labels = files_below[label_folders[folder]] if folder in label_folders else []
        found |= _pair(images, in_labels + files_of_folder.get(folder, []))
        parent = folder
        while labels_folder(parent) != parent and labels_folder(parent) not in files_of_folder:
            parent = posixpath.dirname(parent)
        if folder != parent != labels_folder(parent):
            images_below[labels_folder(parent)] += [image for image in images if image not in found]
    for folder, images in images_below.items():
        found |= _pair(images, files_of_folder[folder])
    claims = Counter(found.values())  # A file that fits images in two folders belongs to neither.
    return {image: file for image, file in found.items() if claims[file] == 1}


def _in_any_folder(listed_images: list[str], images: list[str], files: list[str]) -> dict[str, str]:
    """If names repeat, the splits in the folders' names must tell them apart. Otherwise matching would be a guess."""
    keys = Counter(map(stem_key, (*files, *listed_images)))
    if all(keys[stem_key(file)] <= 2 for file in files):
        by_stem = {stem_key(file): file for file in files}
        stems = match_stems(images, files)
        return {image: by_stem[stems[stem_key(image)]] for image in images if stem_key(image) in stems}
    found: dict[str, str] = {}
    for split in ("train", "val", "test", None):
        own_images, own_files = (
            [each for each in group if infer_split(posixpath.dirname(each)) == split]
            for group in (listed_images, files)
        )
        keys = Counter(map(stem_key, (*own_files, *own_images)))
        if any(keys[stem_key(file)] > 2 for file in own_files):
            return {}
        found |= _pair(own_images, own_files)
    return found


def _pair(images: list[str], files: list[str]) -> dict[str, str]:
    """Match `images` and `files` one to one by their stems."""
    if not images or not files:
        return {}
    counts = [Counter(map(stem_key, group)) for group in (images, files)]
    by_stem = {stem_key(file): file for file in files}
    stems = match_stems(images, files)
    pairs = ((image, stems.get(stem_key(image), "")) for image in images)
    return {image: by_stem[stem] for image, stem in pairs if counts[0][stem_key(image)] == counts[1][stem] == 1}


def _has_yolo_rows(listing: FileListing, label_files: Mapping[str, str]) -> bool:
    """KITTI and DOTA also have a text file for each image."""
    heads = listing.sample_heads(list(label_files.values()), _MAX_FILES_SNIFFED)
    others = sum(kitti.FORMAT.recognizes(head) or dota.FORMAT.recognizes(head) for head in heads)
    return bool(label_files) and others <= len(heads) / 2
