"""Finding and reading Pascal VOC: one XML file per image, split by lists (ImageSets/Main/train.txt) or by folders."""

import math
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

from efficientdet.common.files import read_text
from efficientdet.data.formats.coco import CVAT_ATTRIBUTES
from efficientdet.data.formats.raw_annotations import (
    MAX_NAME_LENGTH,
    AnnotationSource,
    RawAnnotations,
    bounding_box,
    clean_image_sizes,
    is_true,
    normalize_class_name,
    parse_number,
)
from efficientdet.data.formats.records import BoxRecord
from efficientdet.data.formats.split_folders import group_by_split
from efficientdet.data.formats.xml_files import read_xml
from efficientdet.data.index.file_listing import (
    FileListing,
    describe_shared_stems,
    image_ids_from_paths,
    infer_split,
    is_named_as_split,
    normalize_path,
    stem_key,
    stem_of,
    suffix_of,
    without_suffix,
)
from efficientdet.data.index.ids import UNKNOWN
from efficientdet.data.index.name_matching import match_stems
from efficientdet.data.index.problems import ProblemList
from efficientdet.errors import InputError

MAX_XML_BYTES = 32 << 20
_MAX_FILES_SNIFFED = 20  # in each folder
_ROOT_TAG = re.compile(r"<(?:\w+:)?annotation[\s>/]", re.IGNORECASE)
_CLASS_FLAG = re.compile(r"\s+-?[01]$")  # In a list for one class, it says whether the image has that class.
_SECOND_COLUMN = re.compile(r"\s(?:\s-?[01]|-1|\S+\.xml)$")  # a flag that cannot be part of a name, or an XML path


class _VocFile(NamedTuple):
    """The contents of one XML file."""

    image_name: str
    size: tuple[float, float]
    objects: list[BoxRecord]
    has_parts: bool = False
    attributes: frozenset[str] = frozenset()  # their names, as CVAT writes them


_ParsedFiles = dict[str, _VocFile | str]  # each file's contents, or why it cannot be read


def find(listing: FileListing) -> list[AnnotationSource]:
    """Return a source for each split of the Pascal VOC files in `listing`."""
    by_folder = defaultdict(list)
    for file in listing.files(".xml"):
        by_folder[posixpath.dirname(file)].append(file)
    files = [
        file
        for group in by_folder.values()
        if any(_ROOT_TAG.search(listing.head(each)) for each in group[:_MAX_FILES_SNIFFED])
        for file in group
    ]
    if not files:
        return []
    parse_all = cache(partial(_parse_files, listing, files))  # Every split needs the classes of the whole dataset.
    by_split = group_by_split(listing, files)
    sets = _read_image_sets(listing, files, has_split_folders=by_split.keys() != {"all"})
    listed = {file for _, members in sets.values() for file in members}
    if any(infer_split(name) in ("train", None) for name in sets):
        unlisted = (file for file in files if file not in listed)
        message = "XML files that are in no list of images are not used"
        listing.problems.add("unlisted_file", message, unlisted, "To train on one, add it to train.txt.", "note")
    else:
        rest: dict[str, list[str]] = defaultdict(list)
        for split, members in by_split.items():
            rest["train" if sets and split == "all" else split] += [file for file in members if file not in listed]
        sets = {name: (_common_folder(members), members) for name, members in rest.items() if members} | sets
    return [
        AnnotationSource(
            layout="Pascal VOC",
            name=name,
            split=infer_split(name),
            file=file,
            image_folders=("",),
            read=partial(_read, listing, members, parse_all, infer_split(name)),
        )
        for name, (file, members) in sets.items()
    ]


def _common_folder(files: list[str]) -> str:
    return posixpath.commonpath([posixpath.dirname(file) for file in files])


def _read_image_sets(
    listing: FileListing, xml_files: list[str], has_split_folders: bool
) -> dict[str, tuple[str, list[str]]]:
    """Return {set name: (list file, its XML files)}. An entry without an XML file stays, as the name of its image."""
    base_of_list = {
        file: match[1]
        for file in listing.files(".txt")
        if (match := re.match(r"(?i)(.*?)imagesets/(main/)?[^/]+$", file))
    }
    lists_anywhere = not base_of_list and not has_split_folders
    if lists_anywhere:  # A script may have left train.txt and val.txt in any folder.
        base_of_list = dict.fromkeys(filter(is_named_as_split, listing.files(".txt")), "")
    by_stem = defaultdict(list)
    for file in xml_files:
        by_stem[stem_key(file)].append(file)
    sets: dict[str, tuple[str, list[str]]] = {}
    for file, base in base_of_list.items():
        if re.sub(r"[^/]+_(?=[^/_]+$)", "", file) in base_of_list.keys() - {file}:
            continue  # An aeroplane_train.txt next to train.txt is for classification.
        lines = list(filter(None, map(str.strip, read_text(listing.root / file).replace("\\", "/").splitlines())))
        name = stem_of(file)
        if is_per_class := all(_CLASS_FLAG.search(line) and stem_key(line) not in by_stem for line in lines):
            # VoTT writes only such lists, one for each class and split. Their union is the split.
            lines = [_CLASS_FLAG.sub("", line) for line in lines]
            name = ending if infer_split(ending := name.rpartition("_")[2]) else "all"
        lines = [line if stem_key(line) in by_stem else _SECOND_COLUMN.sub("", line).rstrip() for line in lines]
        stems = match_stems(lines, xml_files) if any(stem_key(line) not in by_stem for line in lines) else {}
        members = []
        for line in lines:
            members += _match_list_entry(line, base, by_stem.get(stems.get(stem_key(line), stem_key(line)), []))
        if members and not (lists_anywhere and set(members).isdisjoint(xml_files)):
            name = name if len(set(base_of_list.values())) == 1 else base + name
            first_file, earlier = sets[name] if is_per_class and name in sets else (file, [])
            sets[name] = first_file, list(dict.fromkeys(earlier + members))
    return sets


def _match_list_entry(line: str, base: str, namesakes: list[str]) -> list[str]:
    files = [file for file in namesakes if file.startswith(base)]
    ending = "/" + normalize_path(without_suffix(line))
    return [file for file in files if normalize_path(without_suffix(file)).endswith(ending)] or files or [line]


def _read(
    listing: FileListing,
    files: list[str],
    parse_all: Callable[[], _ParsedFiles],
    split: str | None,
    problems: ProblemList,
) -> RawAnnotations:
    parsed = parse_all()
    readable = {file: voc for file, voc in parsed.items() if isinstance(voc, _VocFile)}
    classes = sorted({each.label for voc in readable.values() for each in voc.objects} - {""})
    labels = {name: label for label, name in enumerate(classes)}
    contents = [readable.get(file, _VocFile("", (0, 0), [])) for file in files]
    image_stems = match_stems(parsed, listing.images)
    image_folder = cache(partial(_image_folder, listing))
    names = [
        posixpath.join(image_folder(posixpath.dirname(file)), _image_name(file, voc, image_stems))
        if file in parsed
        else file
        for file, voc in zip(files, contents, strict=True)
    ]
    problems.add(
        "no_annotation",
        "listed images have no XML file, and count as background",
        (file for file in files if file not in parsed),
        "If they contain objects, label them.",
    )
    problems.add(
        "shared_stem",
        "images differ only in their extension, so they cannot each have an XML file",
        describe_shared_stems(listing, names),
        "Rename or remove one of them.",
    )
    if split in ("train", None):  # The splits share a folder, so one report is enough.
        declared = [*names, *(voc.image_name for voc in readable.values())]
        labeled = {*image_stems.values(), *match_stems(declared, listing.images).values()}
        folders = set(map(posixpath.dirname, names))
        problems.add(
            "unlabelled_image",
            "images that have no XML file are not used",
            (each for each in listing.images if posixpath.dirname(each) in folders and stem_key(each) not in labeled),
            "To train on one as background, give it an XML file with no objects.",
            "note",
        )
    with_parts = (file for file, voc in zip(files, contents, strict=True) if voc.has_parts)
    problems.add(
        "unused_value", "the <part> elements of these files are not used as objects", with_parts, severity="note"
    )
    attributes = {name for voc in contents for name in voc.attributes} - CVAT_ATTRIBUTES
    message = "an object's name is its class, and these attributes are not used"
    problems.add("unused_value", message, sorted(attributes), severity="note")
    objects = [each for voc in contents for each in voc.objects]
    images = [image for image, voc in enumerate(contents) for _ in voc.objects]
    return RawAnnotations(
        file_names=names,
        image_ids=image_ids_from_paths(files),
        sizes=clean_image_sizes(np.array([voc.size for voc in contents], np.float64)),
        classes=classes,
        category_ids=list(range(1, len(classes) + 1)),
        image_indices=np.array(images, np.int64),
        labels=np.array([labels.get(each.label, UNKNOWN) for each in objects], np.int64),
        boxes=np.array([each.box for each in objects], np.float64).reshape(-1, 4),
        box_format="xyxy",
        rotations=np.array([each.rotation for each in objects], np.float64),
        difficult=np.array([each.difficult for each in objects], bool),
        describe_box=lambda row: f"{files[images[row]]}, object {objects[row].position}",
        unreadable={i: error for i, file in enumerate(files) if isinstance(error := parsed.get(file), str)},
    )


def _image_folder(listing: FileListing, xml_folder: str) -> str:
    """Return JPEGImages/a for Annotations/a, or `xml_folder` itself if there is no such folder."""
    parts = xml_folder.split("/")
    for i in reversed(range(len(parts))):
        for name in ("JPEGImages", "images", "Images"):
            if (sibling := "/".join([*parts[:i], name, *parts[i + 1 :]])) in listing.folders:
                return sibling if re.search(r"(?i)ann|label|xml", parts[i]) else xml_folder
    return xml_folder


def _image_name(file: str, voc: _VocFile, image_stems: dict[str, str]) -> str:
    """Prefer the XML file's own name. People rename an image and its XML file without updating `<filename>`."""
    declared = voc.image_name.replace("\\", "/").rpartition("/")[2]
    own = image_stems.get(stem_key(file))
    if not declared or (
        own and stem_of(declared) != stem_of(file) and (stem_key(declared) != own or own == stem_key(file))
    ):
        return stem_of(file) + ("" if suffix_of(stem_of(file)) else suffix_of(declared))
    return declared


def _parse_files(listing: FileListing, files: list[str]) -> _ParsedFiles:
    parsed: _ParsedFiles = {}
    for file in files:
        try:
            parsed[file] = _parse_file(listing.root / file)
        except InputError as error:
            parsed[file] = str(error)
    return parsed


def _parse_file(path: Path) -> _VocFile:
    root = read_xml(path, MAX_XML_BYTES)
    if root.tag != "annotation":
        raise InputError(f"{path}: not Pascal VOC, whose root element is <annotation>.")
    return _VocFile(
        image_name=(root.findtext("filename", "").strip() or root.findtext("path", "").strip())[-MAX_NAME_LENGTH:],
        size=(parse_number(root.findtext("size/width")), parse_number(root.findtext("size/height"))),
        objects=[box for position, each in enumerate(root.iter("object"), 1) for box in _parse_object(each, position)],
        has_parts=root.find("object/part") is not None,
        attributes=frozenset(each.text or "" for each in root.iterfind("object/attributes/attribute/name")),
    )


def _parse_object(element: ElementTree.Element, position: int) -> list[BoxRecord]:
    if is_true(element.findtext("deleted")):  # The LabelMe website keeps the objects that were deleted.
        return []
    # CVAT writes a rotated box as it was before the rotation, with the angle in its attributes.
    rotation = parse_number(element.findtext("attributes/attribute[name='rotation']/value"))
    # Some converters put all boxes of a class in one object.
    boxes = [_numbers(each, "xmin", "ymin", "xmax", "ymax") for each in element.iterfind("bndbox")]
    rotated = element.find("robndbox")  # from roLabelImg
    if not boxes and rotated is not None:
        x, y, width, height, radians = _numbers(rotated, "cx", "cy", "w", "h", "angle")
        boxes = [[x - width / 2, y - height / 2, x + width / 2, y + height / 2]]
        rotation = math.degrees(radians)
    if not boxes:
        points = element.iterfind("polygon//*")
        boxes = [bounding_box([parse_number(each.text) for each in points if re.fullmatch(r"[xy]\d*", each.tag)])]
    label = normalize_class_name(element.findtext("name", ""))
    return [
        BoxRecord(label, box, position, rotation, difficult=is_true(element.findtext("difficult"))) for box in boxes
    ]


def _numbers(element: ElementTree.Element, *keys: str) -> list[float]:
    return [parse_number(element.findtext(key, element.get(key))) for key in keys]
