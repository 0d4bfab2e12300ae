"""What the simple formats share: finding their files, dividing them into splits, and numbering their classes."""

import posixpath
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from efficientdet.data.formats.raw_annotations import MAX_NAME_LENGTH, AnnotationSource, ExifRule, RawAnnotations
from efficientdet.data.formats.records import Document, ImageRecord, number_classes, to_raw_annotations
from efficientdet.data.formats.split_folders import correct_splits, find_split_folders, group_by_split
from efficientdet.data.index.file_listing import (
    FileListing,
    describe_shared_stems,
    infer_split,
    normalize_path,
    stem_key,
    stem_of,
    without_split_words,
    without_suffix,
)
from efficientdet.data.index.ids import Id
from efficientdet.data.index.name_matching import match_stems
from efficientdet.data.index.problems import ProblemList, join_problems
from efficientdet.errors import InputError

_MAX_FILES_SNIFFED = 20  # in each folder, among the files that are named like an image
_MAX_SPLIT_FILES = 50  # A dataset with more files has one for each image or batch, and they are read together.
_MAX_EMPTY_SPLIT_BYTES = 1 << 20


@dataclass(frozen=True)
class RecordFormat:
    """A format whose files are parsed into `ImageRecord`s."""

    layout: str  # its name
    suffixes: tuple[str, ...]
    recognizes: Callable[[str], bool]  # whether a file that starts with this text has the format
    parse: Callable[[FileListing, str], Document]  # raises InputError if the file cannot be read
    has_subsets: Callable[[str], bool] = lambda _: False  # whether a file that starts so may hold several splits
    is_secondary: Callable[[str], bool] = lambda _: False  # whether such a file is used only if there is no other
    always_per_image: bool = False  # Each image has its own file.
    exif_rule: ExifRule = "guess"
    # Divides the files into splits, if each image has its own.
    divide: Callable[[FileListing, Sequence[str]], dict[str, list[str]]] = group_by_split

    def find(self, listing: FileListing) -> list[AnnotationSource]:
        """Return a source for each split of this format in `listing`."""
        files = self._find_files(listing)
        return _Files(self, listing, files).sources() if files else []

    def open(self, listing: FileListing, file: str) -> list[AnnotationSource]:
        """Return the splits in `file` of `listing`. The file of one image stands for all such files in its folder."""
        files = [file]
        if _Files(self, listing, files).is_per_image:
            folder = posixpath.dirname(file)
            files = [each for each in self._find_files(listing) if posixpath.dirname(each) == folder] or files
        return _Files(self, listing, files).sources()

    def _find_files(self, listing: FileListing) -> list[str]:
        candidates = listing.files(*self.suffixes)
        image_stems = match_stems(candidates, listing.images) if candidates else {}
        per_image = defaultdict(list)
        files = []
        for file in candidates:
            if stem_key(file) in image_stems:
                per_image[posixpath.dirname(file)].append(file)
            elif self.recognizes(listing.head(file)):
                files.append(file)
        files = [file for file in files if not self.is_secondary(listing.head(file))] or files
        # A damaged val.csv must give an error. Otherwise training would silently hold out images instead.
        patterns = set(map(without_split_words, files))
        missing = {"train", "val"} - set(map(infer_split, files))
        files += [file for file in candidates if infer_split(file) in missing and without_split_words(file) in patterns]
        for group in per_image.values():
            heads = listing.sample_heads(group, _MAX_FILES_SNIFFED)
            files += group if any(map(self.recognizes, heads)) else []
        return sorted(set(files))


class _Files:
    """The annotation `files` of one dataset. Each is parsed at most once, and only when it is needed."""

    def __init__(self, file_format: RecordFormat, listing: FileListing, files: list[str]) -> None:
        self._format = file_format
        self._listing = listing
        self._files = files
        self._parsed: dict[str, Document | InputError] = {}

    @cached_property
    def is_per_image(self) -> bool:
        """Whether each image has its own annotation file."""
        named_as_image = sum(stem_key(file) in self._image_stems for file in self._files)
        is_many = len(self._files) > _MAX_SPLIT_FILES
        return self._format.always_per_image or is_many or named_as_image > len(self._files) / 2

    @cached_property
    def _image_stems(self) -> dict[str, str]:
        return match_stems(self._files, self._listing.images)

    def sources(self) -> list[AnnotationSource]:
        """Return a source for each split."""
        if not self.is_per_image:
            sources = [source for file in self._files for source in self._sources_of_file(file)]
            return correct_splits(self._listing, sources) if len(sources) == len(self._files) else sources
        return [
            self._source(name, posixpath.commonpath(list(map(posixpath.dirname, files))), files)
            for name, files in self._format.divide(self._listing, self._files).items()
        ]

    def _sources_of_file(self, file: str) -> list[AnnotationSource]:
        if self._format.has_subsets(self._listing.head(file)) or (not infer_split(file) and self._has_split_folders):
            images = self._document(file).images
            if not any(image.subset for image in images):
                self._split_by_image_folders(images)
            subsets = list(dict.fromkeys(image.subset for image in images))
            # The one subset of a file matters only beside other files. Alone, it is all that there is to train on.
            is_named = len(self._files) > 1 and not infer_split(file) and any(map(infer_split, subsets))
            if len(subsets) > 1 or (is_named and not self._listing.legacy_splits):
                return [self._source(subset or "default", file, [file], subset) for subset in subsets]
        folder = posixpath.dirname(file)
        is_namesake = sum(stem_of(each) == stem_of(file) for each in self._files) > 1
        by_folder = folder and (is_namesake or (infer_split(folder) and not infer_split(stem_of(file))))
        return [self._source(folder if by_folder else stem_of(file), file, [file])]

    def _split_by_image_folders(self, images: list[ImageRecord]) -> None:
        folders = [posixpath.dirname(image.name) for image in images]
        if self._listing.legacy_splits:
            folders = list(map(posixpath.basename, folders))
        labels = (box.label for image in images for box in image.boxes)
        split_of = find_split_folders(self._listing, folders, lambda: set(labels))
        if "train" in split_of.values():
            for image, folder in zip(images, folders, strict=True):
                image.subset = split_of[folder] or "train"

    @cached_property
    def _has_split_folders(self) -> bool:
        return len(set(map(infer_split, self._listing.folders)) - {None}) > 1

    def _source(self, name: str, location: str, files: list[str], subset: str | None = None) -> AnnotationSource:
        folder = posixpath.dirname(location)
        inner = (name, f"images/{name}", f"{name}/images", "", "images", "data")
        guesses = [
            posixpath.join(base, each).rstrip("/") for base in (folder, posixpath.dirname(folder)) for each in inner
        ]
        folders = tuple(each for each in dict.fromkeys(guesses) if each in self._listing.folders)
        return AnnotationSource(
            layout=self._format.layout,
            name=name,
            split=infer_split(name),
            file=location,
            image_folders=("",) if self.is_per_image else folders,
            read=partial(self._read, files, subset, infer_split(name)),
            is_empty=partial(self._is_empty, files),
        )

    def _try_parse(self, file: str) -> Document | InputError:
        if file not in self._parsed:
            try:
                self._parsed[file] = document = self._format.parse(self._listing, file)
                for image in document.images:
                    image.name = image.name.strip().replace("\\", "/")[-MAX_NAME_LENGTH:]
                    if self.is_per_image and len(document.images) == 1:
                        image.name = self._image_of(file, image.name)
                    elif self.is_per_image:
                        image.name = posixpath.join(posixpath.dirname(file), image.name)
            except InputError as error:
                self._parsed[file] = error
        return self._parsed[file]

    def _document(self, file: str) -> Document:
        parsed = self._try_parse(file)
        if isinstance(parsed, Document):
            return parsed
        if self.is_per_image:
            return Document([ImageRecord(self._image_of(file, ""), error=str(parsed))])
        raise parsed

    @cached_property
    def _images_by_path(self) -> dict[str, list[str]]:
        table = defaultdict(list)
        for image in self._listing.images:
            table[normalize_path(without_suffix(image))].append(image)
        return table

    def _image_of(self, file: str, declared: str) -> str:
        """Prefer the image next to `file`. People rename an image and its annotations without updating the contents."""
        path = posixpath.normpath(posixpath.join(posixpath.dirname(file), declared))
        stem = self._image_stems.get(stem_key(file), stem_key(file))
        beside = self._images_by_path.get(posixpath.join(normalize_path(posixpath.dirname(file)), stem), [])
        if len(beside) == 1:
            return beside[0]
        if not declared:
            return without_suffix(file)
        without_extension = self._images_by_path.get(normalize_path(path), [])
        return without_extension[0] if len(without_extension) == 1 else path

    @cached_property
    def _documents(self) -> list[Document]:
        """The files of all splits, so that all number their classes alike. A damaged one is reported when read."""
        return [each for each in map(self._try_parse, self._files) if isinstance(each, Document)]

    @cached_property
    def _classes(self) -> dict[str, Id]:
        return number_classes(self._documents)

    def _is_empty(self, files: list[str]) -> bool:
        if len(files) > 1 or (self._listing.root / files[0]).stat().st_size > _MAX_EMPTY_SPLIT_BYTES:
            return False
        parsed = self._try_parse(files[0])
        return isinstance(parsed, Document) and not parsed.images

    def _read(self, files: list[str], subset: str | None, split: str | None, problems: ProblemList) -> RawAnnotations:
        documents = {file: self._document(file) for file in files}
        records = [
            (file, image) for file in files for image in documents[file].images if subset in (None, image.subset)
        ]
        if not records:
            raise InputError(f"{problems.file}: lists no labeled images. Label some, and export it again.")
        problems.extend(join_problems(problem for document in documents.values() for problem in document.problems))
        if self.is_per_image:
            problems.add(
                "shared_stem",
                "images differ only in their extension, so they cannot each have an annotation file",
                describe_shared_stems(self._listing, [image.name for _, image in records]),
                "Rename or remove one of them.",
            )
            files_of_image = defaultdict(list)
            for file, image in records:
                files_of_image[image.name].append(file)
            problems.add(
                "several_annotations",
                "images have several annotation files, and get the boxes of all",
                (" and ".join(each[:4]) for each in files_of_image.values() if len(set(each)) > 1),
                "To use one folder of them, give one of its files to --data.",
            )
        if split in ("train", None):  # The splits may share a folder, so one report is enough.
            self._report_unlisted_images(records, problems)
        with_boxes = {each.box_format: each for each in documents.values() if any(i.boxes for i in each.images)}
        if len(with_boxes) > 1:
            raise InputError(f"{problems.file}: its files give boxes as {' and as '.join(with_boxes)}. Use one form.")
        example = next(iter(with_boxes.values()), documents[files[0]])
        return to_raw_annotations(records, example, self._classes, self._format.exif_rule, problems)

    def _report_unlisted_images(self, records: list[tuple[str, ImageRecord]], problems: ProblemList) -> None:
        names = [image.name for document in self._documents for image in document.images]
        stems = match_stems([*names, *(image.name for _, image in records)], self._listing.images)
        own = {stems.get(stem_key(image.name)) for _, image in records}
        listed = set(stems.values())
        if self.is_per_image:  # Other folders may hold masks or a second camera's images of the same names.
            found = {image.name for _, image in records}.intersection(self._listing.images)
            own = set() if found else own
        else:
            found = set()
        folders = {
            posixpath.dirname(image) for image in self._listing.images if image in found or stem_key(image) in own
        }
        problems.add(
            "unlabelled_image",
            "images that the annotations do not cover are not used",
            (
                each
                for each in self._listing.images
                if posixpath.dirname(each) in folders and stem_key(each) not in listed
            ),
            "To train on one as background, list it with no boxes.",
            "note",
        )
