"""Formats that are recognized but not read, so that the message can name them."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from efficientdet.data.index.file_listing import FileListing, suffix_of
from efficientdet.errors import InputError

_MAX_FILES_SNIFFED = 20  # of each suffix in each folder
_CONVERT = "Export or convert it to COCO JSON, Pascal VOC, YOLO or CSV."
_BY_SUFFIX = {
    **dict.fromkeys((".tfrecord", ".tfrecords", ".record"), ("TensorFlow's TFRecord", _CONVERT)),
    **dict.fromkeys((".parquet", ".arrow"), ("a Parquet or Arrow table", "Save its images, with a metadata.jsonl.")),
    **dict.fromkeys((".xlsx", ".xls", ".ods"), ("a spreadsheet workbook", "If it has the boxes, save it as CSV.")),
}
_JSON = (".json", ".jsonl", ".ndjson", ".manifest", ".odgt", ".labels")
_NUMBER = r"-?[0-9.]+"
# The name, the suffixes, and patterns that must all be in the start of the file.
_BY_CONTENT = (
    ("VGG Image Annotator's own format", (*_JSON, ".csv"), (r"_via_settings|shape_attributes",)),
    ("Supervisely's format", _JSON, (r'"classTitle"',)),
    ("Labelbox's format", _JSON, (r'"data_row"|"Labeled Data"',)),
    ("V7's Darwin format", _JSON, (r"darwin[-.]", r'"annotations"')),
    ("Datumaro's format", _JSON, (r'"items"', r'"label_id"|"dm_format_version"')),
    ("VoTT's own format", _JSON, (r'"assets?"', r'"regions"')),
    ("Scalabel's format, of BDD100K", _JSON, (r'"box2d"',)),
    ("a SageMaker Ground Truth manifest", _JSON, (r'"source-ref"',)),
    ("Google's Vertex AI format", _JSON, (r'"imageGcsUri"',)),
    ("SuperAnnotate's format", _JSON, (r'"instances"', r'"class(Id|Name)"')),
    ("Cityscapes' format", _JSON, (r'"imgHeight"', r'"objects"')),
    ("Edge Impulse's format", _JSON, (r'"boundingBoxes"',)),
    ("CrowdHuman's ODGT format", _JSON, (r'"gtboxes"',)),
    ("FiftyOne's own format", _JSON, (r'"bounding_box"', r'"labels"|"_cls"')),
    ("Ultralytics' NDJSON format", _JSON, (r'"type"\s*:\s*"dataset"', r'"class_names"')),
    ("PaliGemma's format", _JSON, (r"<loc[0-9]{4}>",)),
    ("Google's AutoML CSV without boxes", (".csv",), (r"(?m)^(\w+,)?gs://",)),
    ("Label Studio's CSV", (".csv", ".tsv"), (r"annotation_id", r"original_width")),
    ("dlib's imglab XML", (".xml",), (r"<dataset>", r"<box ")),
    ("KITTI's tracking format", (".txt",), (rf"\A[0-9]+ -?[0-9]+ [A-Za-z]\w*( {_NUMBER}){{14,15}}\s*(\n|\Z)",)),
    ("VisDrone's format", (".txt",), (r"\A(-?[0-9]+,){4}[01],[0-9]+,[012],[012],?\s*(\n|\Z)",)),
    ("MOTChallenge's format", (".txt",), (rf"\A[0-9]+,-?[0-9]+(,{_NUMBER}){{7,8}}\s*(\n|\Z)", r",[0-9]{2}")),
    ("WIDER FACE's format", (".txt",), (r"\A\S+\.jpg\s+[0-9]+\s*\n([0-9]+ ){9}",)),
    ("Keras YOLO's format", (".txt",), (r"\A\S+\.(?i:jpe?g|png) ([0-9]+,){4}[0-9]+",)),
)
SUFFIXES = (*dict.fromkeys(suffix for _, suffixes, _ in _BY_CONTENT for suffix in suffixes), *_BY_SUFFIX)


def refuse_any(listing: FileListing, files: Iterable[str]) -> None:
    """Raise InputError if one of the `files` of `listing` has a known format that cannot be read."""
    counts: Counter[tuple[str, str]] = Counter()
    for file in files:
        suffix = suffix_of(file)
        if suffix in _BY_SUFFIX:
            raise _refusal(listing.root / file, *_BY_SUFFIX[suffix])
        counts[posixpath.dirname(file), suffix] += 1
        if counts[posixpath.dirname(file), suffix] <= _MAX_FILES_SNIFFED:
            head = listing.head(file)
            for name, suffixes, patterns in _BY_CONTENT:
                if suffix in suffixes and all(re.search(pattern, head) for pattern in patterns):
                    raise _refusal(listing.root / file, name, _CONVERT)


def _refusal(path: Path, name: str, fix: str) -> InputError:
    return InputError(f"{path}: this is {name}, which is not supported. {fix}")
