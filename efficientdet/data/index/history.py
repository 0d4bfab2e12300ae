"""Which images a model has trained and validated on. Its checkpoint stores that, and later splits keep to it."""

import base64
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from efficientdet.data.index.dataset_index import DatasetIndex, Split
from efficientdet.data.index.image_names import original_stem
from efficientdet.data.index.similarity import perceptual_hashes
from efficientdet.errors import InputError

# An image is known by its bytes, wherever it is. After a tool has re-encoded it, it is known by its name and its look,
# and a trained-on one by its look alone if no other has that.
_IMAGE_KEY = np.dtype([("file", "<u8"), ("name", "<u4"), ("look", "<u8")])
_NO_IMAGES = np.empty(0, _IMAGE_KEY)
_MAX_BYTES = 1 << 28  # of a stored array: the keys of 13 million images
_MAX_DIFFERENT_BITS = 10  # of the 64 in the perceptual hashes of one image
_MAX_BITS_IF_RENAMED = 4
_PART_BITS = 21  # Hashes that close nearly always have one of three such parts in common.


@dataclass(frozen=True, eq=False)
class SplitHistory:
    """The splits of a run, and of the runs that its weights came from. It holds hashes, and no names or pixels."""

    trained: np.ndarray = field(default_factory=_NO_IMAGES.copy)  # the keys of the images that any of them trained on
    validated: np.ndarray = field(default_factory=_NO_IMAGES.copy)  # and of those that any of them validated on
    held_out: Mapping[str, np.ndarray] = field(default_factory=dict)  # as in DatasetIndex
    keeps_old_rules: bool = False  # The run began in release 0.1, which left copies and predicted labels in place.
    pseudo_labeled: np.ndarray = field(default_factory=_NO_IMAGES.copy)  # the keys of their unlabeled images
    saved_at: float | None = None  # set if that release wrote the checkpoint, so that only its rule is known
    num_trained: int | None = None  # the length of an epoch in that case, if the run folder still tells it
    is_final: bool = False  # The model is only scored, so images that are new to a source do not join its hold-out.

    def to_dict(self) -> dict[str, Any]:
        """Return the history as plain values, for a checkpoint."""
        return {
            "trained": _encode(self.trained),
            "validated": _encode(self.validated),
            "pseudo_labeled": _encode(self.pseudo_labeled),
            "held_out": [[fingerprint, _encode(mask)] for fingerprint, mask in self.held_out.items()],
            "keeps_old_rules": self.keeps_old_rules,
            "saved_at": self.saved_at,
        }

    def for_export(self) -> dict[str, Any] | None:
        """Return the part of `to_dict` that tells which images were held out, or None if none were."""
        if not self.held_out and self.saved_at is None:
            return None
        return replace(self, trained=_NO_IMAGES, pseudo_labeled=_NO_IMAGES).to_dict()

    def after_training_on(self, index: DatasetIndex) -> "SplitHistory":
        """Return the history of a model that has this one, and is then trained on `index`."""
        trained = _distinct([self.trained, _image_keys(index.splits["train"])])
        validated = _distinct([self.validated, _image_keys(index.splits["val"])])
        return SplitHistory(trained, validated, index.held_out, self.keeps_old_rules, self.pseudo_labeled)

    def after_pseudo_labeling(self, unlabeled: Split) -> "SplitHistory":
        """Return the history of a model that has this one, and also learns from the images of `unlabeled`."""
        return replace(self, pseudo_labeled=_distinct([self.pseudo_labeled, _image_keys(unlabeled)]))

    def taught_by(self, teacher: "SplitHistory") -> "SplitHistory":
        """Return this history with the images that the `teacher` has learned from, because its student learns them."""
        trained = _distinct([self.trained, teacher.trained])
        return replace(self, trained=trained, pseudo_labeled=_distinct([self.pseudo_labeled, teacher.pseudo_labeled]))

    def find_images(self, split: Split) -> tuple[np.ndarray, np.ndarray]:
        """Return two (N,) bool masks of the images of `split`: those that were trained on, and those that validated.

        The first includes those that were trained on with pseudo-labels.
        """
        if split.thumbnails is None or not (len(self.trained) or len(self.validated)):
            return np.zeros(len(split), bool), np.zeros(len(split), bool)
        keys = _image_keys(split)
        trained, validated = (np.isin(keys["file"], known["file"]) for known in (self.trained, self.validated))
        changed = ~trained & ~validated
        trained[changed] = _is_reencoded(keys[changed], self.trained)
        validated[changed] = _is_reencoded(keys[changed], self.validated)
        unknown = ~trained & ~validated
        trained[unknown] = _has_same_look(keys["look"][unknown], self.trained["look"])
        if len(self.pseudo_labeled):
            trained |= np.isin(keys["file"], self.pseudo_labeled["file"])
            trained |= SplitHistory(self.pseudo_labeled).find_images(split)[0] & ~validated
        return trained, validated


NO_HISTORY = SplitHistory()


def read_history(stored: Any, file: Path) -> SplitHistory:
    """Rebuild a history from `stored`, the result of `SplitHistory.to_dict` in the checkpoint or export `file`."""
    try:
        trained, validated = (_decode(stored[key], _IMAGE_KEY) for key in ("trained", "validated"))
        pseudo_labeled = _decode(stored["pseudo_labeled"], _IMAGE_KEY)
        held_out = {fingerprint: _decode(mask, np.dtype(bool)) for fingerprint, mask in stored["held_out"]}
        saved_at = None if stored["saved_at"] is None else float(stored["saved_at"])
        return SplitHistory(trained, validated, held_out, bool(stored["keeps_old_rules"]), pseudo_labeled, saved_at)
    except (LookupError, TypeError, ValueError, zlib.error) as error:
        raise InputError(f"{file}: the file is damaged, because it has no usable 'splits'. Restore it.") from error


def _image_keys(split: Split) -> np.ndarray:
    assert split.thumbnails is not None
    keys = np.empty(len(split), _IMAGE_KEY)
    keys["file"] = split.file_hashes
    stems = (original_stem(split.file_name(index)) for index in range(len(split)))
    keys["name"] = [zlib.crc32(stem.encode("utf-8", "surrogatepass")) for stem in stems]
    keys["look"] = perceptual_hashes(split.thumbnails)
    return keys


def _distinct(parts: Sequence[np.ndarray]) -> np.ndarray:
    return np.unique(np.concatenate(parts))


def _is_reencoded(keys: np.ndarray, known: np.ndarray) -> np.ndarray:
    known = known[np.argsort(known["name"])]
    starts, ends = (np.searchsorted(known["name"], keys["name"], side) for side in ("left", "right"))
    found = np.zeros(len(keys), bool)
    for index in np.flatnonzero(ends > starts).tolist():
        differences = known["look"][starts[index] : ends[index]] ^ keys["look"][index]
        found[index] = _count_bits(differences).min() <= _MAX_DIFFERENT_BITS
    return found


def _has_same_look(looks: np.ndarray, known: np.ndarray) -> np.ndarray:
    """A look that several known images share, as those of a fixed camera do, identifies none of them."""
    found = np.zeros(len(looks), bool)
    for shift in range(0, 3 * _PART_BITS, _PART_BITS) if len(known) else ():
        mask = np.uint64((2**_PART_BITS - 1) << shift)
        parts, first, counts = np.unique(known & mask, return_index=True, return_counts=True)
        nearest = np.searchsorted(parts, looks & mask).clip(max=len(parts) - 1)
        is_only_match = (parts[nearest] == looks & mask) & (counts[nearest] == 1)
        found |= is_only_match & (_count_bits(known[first[nearest]] ^ looks) <= _MAX_BITS_IF_RENAMED)
    return found


def _count_bits(hashes: np.ndarray) -> np.ndarray:
    return np.unpackbits(hashes.view(np.uint8)).reshape(-1, 64).sum(1)


def _encode(array: np.ndarray) -> str:
    return base64.b64encode(zlib.compress(array.tobytes())).decode()


def _decode(text: str, dtype: np.dtype) -> np.ndarray:
    decompressor = zlib.decompressobj()
    data = decompressor.decompress(base64.b64decode(text), _MAX_BYTES)
    if not decompressor.eof:
        raise zlib.error("the data is cut short or too long")
    return np.frombuffer(data, dtype)
