"""Pre-labeling: writing clean images with their detections, as a dataset for labeling tools and for `train`.

The layout is the one that the importers share. CVAT needs annotations/instances_SUBSET.json. Label Studio needs
classes.txt, and one flat folder of images with lower-case suffixes. Roboflow pairs images/ with labels/.
"""

import hashlib
import itertools
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath

import numpy as np
import yaml
from PIL import Image

from efficientdet.common.console import log, printable
from efficientdet.common.files import partial_path, write_text
from efficientdet.common.leftovers import remove_leftovers
from efficientdet.data.images.image_io import read_header
from efficientdet.data.index.prediction_folder import (
    DATASET,
    DATASET_MARKER,
    LABEL_HASHES,
    PREDICTED_LABELS,
    is_predicted_dataset,
    label_hashes,
)
from efficientdet.inference.predict.sources import Source, make_unique
from efficientdet.inference.predict.writers import CocoWriter, JsonListWriter, open_coco
from efficientdet.model.spec import ModelSpec
from efficientdet.runtime.postprocess import ImageDetections
from efficientdet.runtime.results import rounded_rows

COCO_FILE = "annotations/instances_default.json"
_MAX_STEM_BYTES = 200  # File systems allow 255 in a name.
_UNSAFE_CHARACTERS = re.compile(r"[/\\\x00-\x1f\ud800-\udfff]")
_SUFFIX_OF_FORMAT = {"JPEG": ".jpg", "MPO": ".jpg", "PNG": ".png"}  # the formats that every browser shows
_IGNORED_FILES = (DATASET_MARKER, ".DS_Store", "Thumbs.db")  # A file manager adds the last two.


def choose_dataset_folder(output: Path, sources: Sequence[Source], draw: bool) -> Path:
    """Return `output`/dataset, or else dataset-2 and so on. Only an unchanged dataset of an earlier run is replaced.

    Args:
        output: The folder for the results.
        sources: The inputs. A folder that holds one of them is not chosen.
        draw: Whether annotated copies are written. A folder that they go to is not chosen.
    """
    source_folders = {source.path.resolve().parent for source in sources if not source.live}
    drawn_names = {source.output_path.relative_to(output).parts[0].casefold() for source in sources if draw}
    for number in itertools.count(1):
        folder = output / (DATASET if number == 1 else f"{DATASET}-{number}")
        if folder.name in drawn_names:
            reason = "annotated copies go there"
        elif not os.path.lexists(folder):
            break
        elif any(each.is_relative_to(folder.resolve()) for each in source_folders):
            reason = "it holds some of the sources"
        elif not _is_unchanged(folder):
            reason = "it has files that were changed, or that predict did not write"
        else:
            break
        log.warning("%s", printable(f"The new dataset does not replace {folder}, because {reason}."))
    return folder


class DatasetWriter:
    """Adds images to the dataset in `folder`. They get COCO labels with a `coco_writer`, and YOLO labels if `yolo`.

    The detections also go to `record`, by which training tells the labels that nobody has corrected.
    """

    def __init__(
        self, folder: Path, spec: ModelSpec, record: JsonListWriter, coco_writer: CocoWriter | None, yolo: bool
    ) -> None:
        self._classes = spec.classes
        self._record = record
        self._folder = folder
        self._coco_writer = coco_writer
        self._yolo = yolo
        self._label_names = {"classes.txt"}  # labelImg keeps its own classes.txt among the label files.
        # A label without a name is an unused output, as in COCO's weights. YOLO's numbers have no gaps.
        named = [label for label, name in enumerate(spec.classes) if name]
        self._class_numbers = {label: number for number, label in enumerate(named)}
        (folder / "images").mkdir()
        if yolo:
            (folder / "labels").mkdir()
            names = [spec.classes[label] for label in named]
            write_text(folder / "classes.txt", "".join(" ".join(name.splitlines()) + "\n" for name in names))
            # There is no `val`, so that `train` holds out some images instead of validating on its training set.
            config = {"train": "images", "nc": len(names), "names": names}
            write_text(folder / "data.yaml", yaml.safe_dump(config, sort_keys=False, allow_unicode=True))

    def add(self, source: Source, image: np.ndarray, detections: ImageDetections) -> str:
        """Add `source`, with its upright (H, W, 3) uint8 `image` and its `detections`. Return its name in images/."""
        # The stem must be unique by itself, because it names the label file.
        stem = make_unique(PurePosixPath(f"{_flat_stem(source.name)}.txt"), self._label_names).stem
        file_name = _write_image(source.path, image, self._folder / "images", stem)
        detections = detections.select(np.isin(detections.labels, list(self._class_numbers)))
        for box, _, label in rounded_rows(detections):
            self._record.add({"file": file_name, "label": self._classes[label], "box": box})
        if self._coco_writer is not None:
            self._coco_writer.add(file_name, image, detections)
        if self._yolo:
            corners = detections.boxes.astype(float).reshape(-1, 2, 2) / image.shape[1::-1]
            boxes = np.hstack([corners.mean(axis=1), corners[:, 1] - corners[:, 0]])  # (K, 4) center and size
            lines = (
                f"{self._class_numbers[label]} {' '.join(f'{value:.7f}' for value in box)}\n"
                for label, box in zip(detections.labels.tolist(), boxes, strict=True)
            )
            (self._folder / "labels" / f"{stem}.txt").write_bytes("".join(lines).encode())
        return file_name


@contextmanager
def open_dataset(folder: Path, spec: ModelSpec, *, coco: bool, yolo: bool) -> Iterator[DatasetWriter]:
    """Yield a writer for a dataset that replaces `folder` when it is complete. A failure leaves `folder` unchanged.

    Args:
        folder: From `choose_dataset_folder`.
        spec: Has the classes.
        coco: Whether to write COCO labels.
        yolo: Whether to write YOLO labels.
    """
    remove_leftovers([folder])
    new, old = partial_path(folder), partial_path(folder)
    new.mkdir()
    try:
        with ExitStack() as stack:
            coco_writer = None
            if coco:
                (new / COCO_FILE).parent.mkdir()
                coco_writer = stack.enter_context(open_coco(new / COCO_FILE, spec.classes, _category_ids(spec)))
            record = JsonListWriter(stack.enter_context((new / PREDICTED_LABELS).open("wb")))
            yield DatasetWriter(new, spec, record, coco_writer, yolo)
            record.finish()
        write_text(new / LABEL_HASHES, "\n".join(label_hashes(new).values()))
        write_text(new / DATASET_MARKER, _fingerprint(new))
        if os.path.lexists(folder):
            if not _is_unchanged(folder):
                raise FileExistsError("it was changed during this run")
            folder.rename(old)
        new.rename(folder)
    finally:
        for temporary in filter(Path.exists, (new, old)):
            shutil.rmtree(temporary)


def _category_ids(spec: ModelSpec) -> Sequence[int | str]:
    """CVAT and Label Studio need integers, and CVAT reads 0 as "no class"."""
    if all(isinstance(each, int) and each > 0 for each in spec.category_ids):
        return spec.category_ids
    return range(1, len(spec.classes) + 1)


def _flat_stem(name: str) -> str:
    """Turn day1/a.jpg into day1_a. A leading dot would hide the file."""
    stem = _UNSAFE_CHARACTERS.sub("_", str(PurePosixPath(name).with_suffix("")))
    return stem.encode()[-_MAX_STEM_BYTES:].decode(errors="ignore").lstrip(". ").strip() or "image"


def _write_image(source: Path, image: np.ndarray, folder: Path, stem: str) -> str:
    """Copy `source`, and return the new name. Tools disagree about EXIF, so a rotated image is saved upright."""
    image_format, info = read_header(source)
    suffix = _SUFFIX_OF_FORMAT.get(image_format or "")
    if info.orientation == 1 and (suffix or info.high_bit_depth):  # Training needs all bits of a 16-bit image.
        path = folder / (stem + (suffix or source.suffix.lower()))
        shutil.copyfile(source, path)  # With a link, editing the copy would alter the original.
    elif suffix == ".jpg":
        path = folder / f"{stem}.jpg"
        Image.fromarray(image).save(path, "JPEG", quality=95, subsampling=0)
    else:
        path = folder / f"{stem}.png"
        Image.fromarray(image).save(path, "PNG", compress_level=1)
    return path.name


def _is_unchanged(folder: Path) -> bool:
    if folder.is_symlink() or not is_predicted_dataset(folder):
        return False
    return (folder / DATASET_MARKER).read_bytes() == _fingerprint(folder).encode()


def _fingerprint(folder: Path) -> str:
    """A hash that changes when a file in `folder` is added, removed, renamed or written."""
    digest = hashlib.sha256()
    for path in sorted(path for path in folder.rglob("*") if path.name not in _IGNORED_FILES):
        status = path.lstat()
        version = () if path.is_dir() else (status.st_size, status.st_mtime_ns)
        digest.update(ascii((path.relative_to(folder).as_posix(), version)).encode())
    return digest.hexdigest()
