"""Finding the frames of "CVAT for video". Its XML numbers the frames, but does not name their images."""

import posixpath
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from efficientdet.data.formats.raw_annotations import parse_number
from efficientdet.data.index.file_listing import FileListing, files_by_folder, stem_of
from efficientdet.data.index.problems import ProblemList
from efficientdet.errors import InputError

_FRAME_NAME = re.compile(r"frame_([0-9]{6,9})")


@dataclass
class Video:
    """The tracks of one task, and what the XML says about its video."""

    meta: Element  # the <task> or the <job>
    subset: str
    tracks: list[Element]
    offset: float = 0  # what a project adds to the task's own frame numbers
    is_alone: bool = True  # Its subset has no other task.

    def number(self, key: str) -> float:
        """Return the number under `key` in the task's description, or NaN."""
        return parse_number(self.meta.findtext(key))

    @property
    def step(self) -> int:
        """The task has every `step`-th frame of its video."""
        step = re.search(r"step\s*=\s*([0-9]{1,9})", self.meta.findtext("frame_filter", ""))
        return int(step[1]) if step else 1


def find_videos(root: Element, file: str) -> list[Video]:
    """Return the videos that have tracks in `root`, which is the XML `file`.

    A project numbers the frames of each subset through, task after task.
    """
    tracks = defaultdict(list)
    for track in root.iterfind("track"):
        tracks[track.get("subset", ""), track.get("task_id")].append(track)
    tasks_of_subset = defaultdict(list)
    for meta in root.iterfind("meta/project/tasks/task"):
        tasks_of_subset[meta.findtext("subset", "")].append(Video(meta, "", []))
    tasks = {}
    for group in tasks_of_subset.values():
        offset = 0.0
        for task in group:
            tasks[task.meta.findtext("id", "").strip()] = task
            task.offset, task.is_alone = offset, len(group) == 1
            offset += parse_number(task.meta.findtext("start_frame") or 0) + task.step * task.number("size")
    only_task = next((each for each in root.iterfind("meta/*") if each.tag in ("task", "job")), Element("task"))
    num_videos = Counter(subset for subset, _ in tracks)
    videos = []
    for (subset, task_id), own in tracks.items():
        task = tasks.get(task_id or "") or Video(only_task, "", [], is_alone=num_videos[subset] == 1)
        if not task.is_alone and not task.offset + task.number("size") >= 0:
            raise InputError(
                f"{file}: has the tracks of several videos, and does not say which frames are whose. "
                'Export the project as "CVAT for images".'
            )
        videos.append(Video(task.meta, subset, own, task.offset, task.is_alone))
    return videos


class FrameFinder:
    """Finds the images of the `videos` of the XML `file` of `listing`."""

    def __init__(self, listing: FileListing, file: str, videos: list[Video]) -> None:
        self._base = posixpath.dirname(file)
        folders = [folder for video in videos for folder in (*self._own_folders(video), *self._shared_folders(video))]
        self._images = files_by_folder(listing.images, folders)
        self._numbered: dict[str, dict[int, str]] = {}

    def find(self, video: Video, problems: ProblemList) -> dict[int, str]:
        """Return the image of each frame number of `video`, relative to the folder of the XML."""
        own = next(filter(self._images.get, self._own_folders(video)), None)
        folder = next(filter(self._images.get, self._shared_folders(video)), None) if own is None else own
        if folder is None:
            raise InputError(
                f'{problems.file}: the frames of its video were not found. Export it with "Save images" turned on.'
            )
        numbered = self._number_frames(folder, problems)
        offset, start, stop = int(video.offset), video.number("start_frame"), video.number("stop_frame")
        if own is None and not video.is_alone:
            first = offset + int(start if 0 < start < 1e9 else 0)
            last = first + video.step * min(video.number("size"), 1e9)
            numbers = range(first, int(last)) if last - first < len(numbered) else sorted(numbered)
            frames = {number: numbered[number] for number in numbers if first <= number < last and number in numbered}
        else:
            # ffmpeg numbers frames from 1, and CVAT from 0.
            is_from_one = not start > 0 and sorted(numbered) == list(range(1, len(numbered) + 1))
            if not numbered or (is_from_one and len(numbered) == video.number("size")):
                return dict(enumerate(self._order_frames(folder, video, problems), offset))
            frames = {
                number + offset: image for number, image in numbered.items() if not (number < start or number > stop)
            }
        if not frames:
            raise _unmatched_frames(problems)
        return frames

    def _shared_folders(self, video: Video) -> list[str]:
        folders = (f"images/{video.subset}", "images", video.subset, "", "../images", "..")
        return [posixpath.normpath(posixpath.join(self._base, each)).removeprefix(".") for each in folders]

    def _own_folders(self, video: Video) -> list[str]:
        """People who extract the frames of a project themselves give each video a folder."""
        names = (video.meta.findtext(key, "").strip() for key in ("name", "source"))
        spellings = [each for name in names if name and not video.is_alone for each in (name, name.rpartition(".")[0])]
        return [posixpath.join(folder, name) for folder in self._shared_folders(video) for name in spellings if name]

    def _relative(self, image: str) -> str:
        return posixpath.relpath(image, self._base or ".")

    def _number_frames(self, folder: str, problems: ProblemList) -> dict[int, str]:
        if folder not in self._numbered:
            numbered = self._numbered[folder] = {}
            for image in map(self._relative, self._images[folder]):
                match = _FRAME_NAME.fullmatch(stem_of(image))
                first = numbered.setdefault(int(match[1]), image) if match else image
                if posixpath.dirname(first) != posixpath.dirname(image):
                    raise InputError(
                        f"{problems.file}: a frame could be {first} or {image}. Put each XML beside its own frames, "
                        "or name each folder of frames as its task."
                    )
        return self._numbered[folder]

    def _order_frames(self, folder: str, video: Video, problems: ProblemList) -> list[str]:
        images = list(map(self._relative, self._images[folder]))
        if len(images) != video.number("size") or video.number("start_frame") > 0 or video.step != 1:
            raise _unmatched_frames(problems)
        images.sort(key=lambda image: re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), image))
        problems.add(
            "frame_order",
            "the images are not named as CVAT names frames, and are matched to the frames in the order of their names",
            [f"frame 0 is {images[0]}"],
            "Look at the boxes with `check --output DIR`.",
        )
        return images


def _unmatched_frames(problems: ProblemList) -> InputError:
    return InputError(
        f"{problems.file}: its frames are not named frame_000000 and so on, as CVAT numbers them, so the tracks cannot "
        'be matched to them. Export it as "CVAT for images", or with "Save images" turned on.'
    )
