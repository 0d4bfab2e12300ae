"""Pascal VOC: an XML file an image, split by lists such as ImageSets/Main/train.txt or by the names of folders."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

from efficientdet.common.files import read_text
from efficientdet.data.file_listing import (
    FileListing,
    infer_split,
    is_named_as_split,
    normalize_path,
    short_names,
    stem_of,
    suffix_of,
    without_suffix,
)
from efficientdet.data.formats.raw_annotations import (
    MAX_NAME_LENGTH,
    AnnotationSource,
    RawAnnotations,
    bounding_box,
    declared_sizes,
    normalize_class_name,
    parse_number,
)
from efficientdet.data.ids import UNKNOWN
from efficientdet.data.problems import Problems
from efficientdet.errors import InputError

MAX_XML_BYTES = 32 << 20
_FILES_SNIFFED = 20  # in each folder
_ROOT_TAG = re.compile(rb"<(?:\w+:)?annotation[\s>/]", re.IGNORECASE)
_FLAG = re.compile(r"\s+-?[01]$")  # whether the image has the class that the list is for
_SECOND_COLUMN = re.compile(r"\s(?:\s-?[01]|-1|\S+\.xml)$")  # a flag that no name would end in, or the XML file's path
_CORNERS = ("xmin", "ymin", "xmax", "ymax")


class _Sheet(NamedTuple):
    """What one XML file says."""

    file_name: str
    size: tuple[float, float]
    objects: list[tuple[str, list[float], float]]  # name, corners and turn


_Sheets = dict[str, _Sheet | str]  # each file's sheet, or why it cannot be read


def find(tree: FileListing) -> list[AnnotationSource]:
    by_folder = defaultdict(list)
    for file in tree.files(".xml"):
        by_folder[posixpath.dirname(file)].append(file)
    ours = [xs for xs in by_folder.values() if any(_ROOT_TAG.search(tree.head(x)) for x in xs[:_FILES_SNIFFED])]
    if not (files := [file for folder in ours for file in folder]):
        return []
    sheets = cache(partial(_parse_all, tree, files))  # every split numbers the classes of the whole dataset
    groups = _listed_sets(tree, files)
    if not any(infer_split(name) in ("train", None) for name in groups):
        listed = {file for _, members in groups.values() for file in members}
        by_role = defaultdict(list)
        for file in files:
            if file not in listed:
                by_role[infer_split(posixpath.dirname(file)) or ("train" if groups else "all")].append(file)
        groups = {name: (_common_folder(members), members) for name, members in by_role.items()} | groups
    return [
        AnnotationSource(
            "Pascal VOC", name, infer_split(name), file, ("",), partial(_read, tree, members, sheets, infer_split(name))
        )
        for name, (file, members) in groups.items()
    ]


def _common_folder(files: list[str]) -> str:
    return posixpath.commonpath([posixpath.dirname(file) for file in files])


def _listed_sets(tree: FileListing, files: list[str]) -> dict[str, tuple[str, list[str]]]:
    """Each list's file and XML files. An entry that has no XML file stands for its image."""
    lists = {
        file: match[1] for file in tree.files(".txt") if (match := re.match(r"(?i)(.*?)imagesets/(main/)?[^/]+$", file))
    }
    loose = not lists and not any(map(infer_split, {posixpath.dirname(file) for file in files}))
    if loose:  # train.txt and val.txt, wherever a script left them
        lists = dict.fromkeys(filter(is_named_as_split, tree.files(".txt")), "")
    by_stem = defaultdict(list)
    for file in files:
        by_stem[normalize_path(stem_of(file))].append(file)
    sets: dict[str, tuple[str, list[str]]] = {}
    for file, base in lists.items():
        if re.sub(r"[^/]+_(?=[^/_]+$)", "", file) in lists.keys() - {file}:
            continue  # aeroplane_train.txt, beside train.txt, is for classification
        lines = list(filter(None, map(str.strip, read_text(tree.root / file).replace("\\", "/").splitlines())))
        name = stem_of(file)
        if of_one_class := all(_FLAG.search(line) and normalize_path(stem_of(line)) not in by_stem for line in lines):
            # VoTT writes only these, a list for each class and split. Together they are the split.
            lines, ending = [_FLAG.sub("", line) for line in lines], name.rpartition("_")[2]
            name = ending if infer_split(ending) else "all"
        members = [member for line in lines for member in _listed_files(line, base, by_stem)]
        if members and not (loose and set(members).isdisjoint(files)):
            name = name if len(set(lists.values())) == 1 else base + name
            first, earlier = sets[name] if of_one_class and name in sets else (file, [])
            sets[name] = first, list(dict.fromkeys(earlier + members))
    return sets


def _listed_files(line: str, base: str, by_stem: dict[str, list[str]]) -> list[str]:
    if normalize_path(stem_of(line)) not in by_stem:
        line = _SECOND_COLUMN.sub("", line).rstrip()
    fitting = [each for each in by_stem.get(normalize_path(stem_of(line)), []) if each.startswith(base)]
    ending = "/" + normalize_path(without_suffix(line))
    return [each for each in fitting if normalize_path(without_suffix(each)).endswith(ending)] or fitting or [line]


def _read(
    tree: FileListing, members: list[str], all_sheets: Callable[[], _Sheets], role: str | None, problems: Problems
) -> RawAnnotations:
    sheets = all_sheets()
    classes = sorted({name for each in sheets.values() if isinstance(each, _Sheet) for name, *_ in each.objects} - {""})
    labels = {name: label for label, name in enumerate(classes)}
    unreadable = {place: why for place, file in enumerate(members) if isinstance(why := sheets.get(file), str)}
    own = [each if isinstance(each := sheets.get(file), _Sheet) else _Sheet("", (0, 0), []) for file in members]
    stems = {normalize_path(stem_of(image)) for image in tree.images}
    homes = cache(partial(_image_folder, tree))
    names = [
        posixpath.join(homes(posixpath.dirname(file)), _image_name(file, sheet, stems)) if file in sheets else file
        for file, sheet in zip(members, own, strict=True)
    ]
    problems.add(
        "no_annotation", "listed images have no XML file, and count as background",
        (file for file in members if file not in sheets), "If they hold objects, label them.",
    )  # fmt: skip
    if role in ("train", None):  # once is enough for a folder that the splits share
        _report_unlabeled(tree, sheets, names, problems)
    rows = [(image, place, *found) for image, sheet in enumerate(own) for place, found in enumerate(sheet.objects)]
    return RawAnnotations(
        names, list(short_names(members)), declared_sizes(np.array([sheet.size for sheet in own], np.float64)),
        classes, list(range(1, len(classes) + 1)),
        images=np.array([row[0] for row in rows], np.int64),
        labels=np.array([labels.get(row[2], UNKNOWN) for row in rows], np.int64),
        boxes=np.array([row[3] for row in rows], np.float64).reshape(-1, 4), form="xyxy",
        turns=np.array([row[4] for row in rows], np.float64),
        describe=lambda row: f"{members[rows[row][0]]}, object {rows[row][1] + 1}", unreadable=unreadable,
    )  # fmt: skip


def _report_unlabeled(tree: FileListing, sheets: _Sheets, names: list[str], problems: Problems) -> None:
    written = (each.file_name for each in sheets.values() if isinstance(each, _Sheet))
    described = {normalize_path(stem_of(name)) for name in (*sheets, *names, *written)}
    folders = {posixpath.dirname(name) for name in names}
    problems.add(
        "unlabelled_image", "images that have no XML file are not used",
        (x for x in tree.images if posixpath.dirname(x) in folders and normalize_path(stem_of(x)) not in described),
        "To train on one as background, give it an XML file with no objects.", "note",
    )  # fmt: skip


def _image_folder(tree: FileListing, folder: str) -> str:
    """JPEGImages/a for Annotations/a, or the XML files' own folder."""
    parts = folder.split("/")
    for place in reversed(range(len(parts))):
        for name in ("JPEGImages", "images", "Images"):
            if (sibling := "/".join([*parts[:place], name, *parts[place + 1 :]])) in tree.folders:
                return sibling if re.search(r"(?i)ann|label|xml", parts[place]) else folder
    return folder


def _image_name(file: str, sheet: _Sheet, stems: set[str]) -> str:
    """Files are renamed in pairs while `<filename>` goes stale, so the XML file's own name comes first."""
    written = sheet.file_name.replace("\\", "/").rpartition("/")[2]
    if not written or (stem_of(written) != stem_of(file) and normalize_path(stem_of(stem_of(file))) in stems):
        return stem_of(file) + ("" if suffix_of(stem_of(file)) else suffix_of(written))
    return written


def _parse_all(tree: FileListing, files: list[str]) -> _Sheets:
    sheets: _Sheets = {}
    for file in files:
        try:
            sheets[file] = _parse(tree, file)
        except InputError as error:
            sheets[file] = str(error)
    return sheets


def _parse(tree: FileListing, file: str) -> _Sheet:
    path = tree.root / file
    text = _text(tree, file).lstrip()
    if "<!ENTITY" in text:
        raise InputError(f"{path}: defines XML entities, which are not read. Write the values out.")
    try:  # labeling tools leave the & of a folder's name as it is
        root = ElementTree.fromstring(
            re.sub(r"(?s)(<!\[CDATA\[.*?(?:]]>|$))|&(?!#?\w+;)", lambda m: m[1] or "&amp;", text)
        )
    except (ElementTree.ParseError, UnicodeError) as error:
        raise InputError(f"{path}: not valid XML ({error}). Export it again.") from error
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    if root.tag != "annotation":
        raise InputError(f"{path}: not Pascal VOC, whose outermost element is <annotation>.")
    name = root.findtext("filename", "").strip() or root.findtext("path", "").strip()
    size = parse_number(root.findtext("size/width")), parse_number(root.findtext("size/height"))
    objects = [
        (normalize_class_name(each.findtext("name", "")), _box(each), _turn(each)) for each in root.iter("object")
    ]
    return _Sheet(name[-MAX_NAME_LENGTH:], size, objects)


def _text(tree: FileListing, file: str) -> str:
    declared = re.match(rb"""\s*<\?xml[^>]*encoding=["'](?!utf)([\w-]+)""", tree.head(file), re.IGNORECASE)
    path = tree.root / file
    with suppress(LookupError, UnicodeError, OSError):  # then the declaration is wrong, or read_text says what is
        if declared and path.stat().st_size <= MAX_XML_BYTES:
            return path.read_bytes().decode(declared[1].decode())
    return read_text(path, MAX_XML_BYTES)


def _turn(element: ElementTree.Element) -> float:
    """CVAT writes a turned box as it was before turning, with the angle among its attributes."""
    return parse_number(element.findtext("attributes/attribute[name='rotation']/value"))


def _box(element: ElementTree.Element) -> list[float]:
    if (box := element.find("bndbox")) is not None:
        return [parse_number(box.findtext(corner, box.get(corner))) for corner in _CORNERS]
    points = element.iterfind("polygon//*")
    return bounding_box([parse_number(each.text) for each in points if re.fullmatch(r"[xy]\d*", each.tag)])
