"""Time the index against pycocotools on a synthetic dataset of COCO's size, and on a tenth of it.

    python utils/benchmark_index.py FOLDER [--images 118000] [--write_only] [--formats]

FOLDER receives the datasets (about 500 MB) and keeps them for the next run. Each figure comes from a fresh process.
The images are links to a few JPEG files, so the times leave out reading 118,000 files from a cold disk.
With --formats, it reports the CPU time and the peak memory of indexing the same boxes in each of the other formats.
"""

import argparse
import json
import multiprocessing
import os
import pickle
import resource
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from string import Template
from typing import Any

import numpy as np
import psutil
from PIL import Image
from pycocotools.coco import COCO

from efficientdet.common.console import format_table
from efficientdet.common.files import make_folder
from efficientdet.config.settings import Settings
from efficientdet.data.formats import open_path
from efficientdet.data.index.build import load_coco_annotations, load_dataset
from efficientdet.data.index.cache import index_source

BOXES_PER_IMAGE = 860_000 / 118_000
POINTS_PER_POLYGON = 28  # gives a file of the size of COCO's train2017
LINKS_PER_FILE = 1000


def annotation_file(folder: Path, split: str = "train") -> Path:
    return folder / "annotations" / f"instances_{split}.json"


def write_images(folder: Path, count: int, rng: np.random.Generator, name: str = "{:012}.jpg") -> list[str]:
    folder.mkdir(parents=True)
    image = Image.fromarray(rng.integers(0, 256, (30, 40, 3), np.uint8)).resize((640, 480))
    names = list(map(name.format, range(count)))
    for number, each in enumerate(names):
        if number % LINKS_PER_FILE:
            os.link(folder / names[number - number % LINKS_PER_FILE], folder / each)
        else:
            image.save(folder / each)
    return names


def write_split(folder: Path, split: str, count: int) -> None:
    rng = np.random.default_rng(0)
    names = write_images(folder / split, count, rng)
    images = [{"id": number, "file_name": name, "width": 640, "height": 480} for number, name in enumerate(names)]
    categories = [{"id": number, "name": f"class {number}"} for number in range(1, 81)]
    polygons = [
        json.dumps([points]) for points in rng.uniform(0, 480, (1000, 2 * POINTS_PER_POLYGON)).round(2).tolist()
    ]
    boxes = rng.uniform(4, 240, (round(count * BOXES_PER_IMAGE), 4)).round(2).tolist()
    annotation_file(folder).parent.mkdir(exist_ok=True)
    with annotation_file(folder, split).open("w") as file:
        file.write(f'{{"images": {json.dumps(images)}, "categories": {json.dumps(categories)}, "annotations": [')
        for number, (box, image_id) in enumerate(zip(boxes, rng.integers(0, count, len(boxes)).tolist(), strict=True)):
            file.write(
                f'{"," if number else ""}{{"segmentation": {polygons[number % 1000]}, "area": {box[2] * box[3] / 2}, '
                f'"iscrowd": 0, "image_id": {image_id}, "bbox": {box}, '
                f'"category_id": {number % 80 + 1}, "id": {number}}}'
            )
        file.write("]}")


def write_formats(folder: Path, count: int) -> dict[str, Path]:
    """Write one set of images with its boxes in each format, and return a file of each."""
    rng = np.random.default_rng(0)
    names = write_images(folder, count, rng, "frame_{:06}.jpg")
    boxes = dict(zip(names, rng.integers(4, 240, (count, round(BOXES_PER_IMAGE), 4)).tolist(), strict=True))

    def each_box(name: str, template: str, separator: str = ",") -> str:
        return separator.join(
            Template(template).substitute(
                name=name, frame=name[6:-4], label=f"class {x % 80}", x=x, y=y, w=w, h=h, x2=x + w, y2=y + h
            )
            for x, y, w, h in boxes[name]
        )

    def each_image(start: str, box: str, end: str, separator: str = ",", box_separator: str = ",") -> str:
        return separator.join(start.replace("$name", name) + each_box(name, box, box_separator) + end for name in names)

    corners = 'xtl="$x" ytl="$y" xbr="$x2" ybr="$y2"'
    size = '"x": $x, "y": $y, "width": $w, "height": $h'
    region = '{"from_name": "a", "value": {"x": 0.$x, "y": 0.$y, "width": 9.$w, "height": 9.$h, "labels": ["$label"]}}'
    cvat = each_image('<image name="$name">', f'<box label="$label" {corners}/>', "</image>", "", "")
    tracks = each_image("", f'<track label="$label"><box frame="$frame" {corners}/></track>', "", "", "")
    tasks = each_image('{"data": {"image": "$name"}, "annotations": [{"result": [', region, "]}]}")
    createml = each_image(
        '{"image": "$name", "annotations": [', f'{{"label": "$label", "coordinates": {{{size}}}}}', "]}"
    )
    objects = '{"bbox": [$x, $y, $w, $h], "category": "$label"}'
    files = {
        "cvat_images.xml": f"<annotations>{cvat}</annotations>",
        "cvat_video.xml": f"<annotations>{tracks}</annotations>",
        "label_studio.json": f"[{tasks}]",
        "createml.json": f"[{createml}]",
        "metadata.jsonl": each_image('{"file_name": "$name", "objects": [', objects, "]}", "\n"),
        "boxes.csv": "file,class,x,y,w,h\n" + each_image("", "$name,$label,$x,$y,$w,$h", "", "\n", "\n"),
    }
    for file, text in files.items():
        (folder / file).write_text(text)
    for name in names:
        shapes = each_box(name, '{"label": "$label", "shape_type": "rectangle", "points": [[$x, $y], [$x2, $y2]]}')
        (folder / name).with_suffix(".json").write_text(f'{{"imagePath": "{name}", "shapes": [{shapes}]}}')
    return {file: folder / file for file in files} | {"labelme": (folder / names[0]).with_suffix(".json")}


def measure_format(file: Path, cache: Path) -> str:
    """Return the CPU time and the peak memory of indexing `file`. Only Label Studio's format needs the images."""
    start = time.process_time()
    listing, (source,) = open_path(file)
    index_source(listing, source, cache, with_images=False)
    return f"{time.process_time() - start:.1f} s, {peak_megabytes():,.0f} MB"


def compare_formats(folder: Path, counts: list[int]) -> None:
    columns = []
    for count in counts:
        with tempfile.TemporaryDirectory(dir=folder) as temporary:
            files = in_fresh_process(write_formats, Path(temporary) / "data", count)
            columns.append([in_fresh_process(measure_format, file, Path(temporary)) for file in files.values()])
    print(format_table([["", *(f"{count:,} images" for count in counts)], *zip(files, *columns, strict=True)]))


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def load_with_pycocotools(folder: Path, _: Path) -> Any:
    with redirect_stdout(None):
        return COCO(annotation_file(folder))


def index_file(folder: Path, cache: Path) -> Any:
    return load_coco_annotations(annotation_file(folder), cache)


def index_dataset(folder: Path, cache: Path) -> Any:
    return load_dataset(Settings(data=folder, cache_dir=cache))


def timed(job: Callable[[Path, Path], Any], folder: Path, cache: Path) -> tuple[float, float]:
    """Return the seconds that `job` takes, and the process's peak memory in MB."""
    start = time.perf_counter()
    result = job(folder, cache)  # noqa: F841  (freeing it is not part of the time)
    seconds = time.perf_counter() - start
    return seconds, peak_megabytes()


def pickled_split(folder: Path, cache: Path) -> bytes:
    return pickle.dumps(index_dataset(folder, cache).splits["train"])


def worker_growth(pickled: bytes) -> float:
    """Return the private (not shared) memory, in MB, that a worker gains by reading every image's annotations."""

    def private() -> int:
        memory = psutil.Process().memory_info()
        return memory.rss - getattr(memory, "shared", 0)

    before = private()
    split = pickle.loads(pickled)
    for image in range(len(split)):
        split.ground_truth(image), split.file_name(image), split.image_id(image)
    return (private() - before) / 1e6


def in_fresh_process(function: Callable[..., Any], *arguments: object) -> Any:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def measure(folder: Path) -> dict[str, str]:
    results = {"annotation file": f"{annotation_file(folder).stat().st_size / 1e6:.0f} MB"}
    jobs = {
        "pycocotools": load_with_pycocotools,
        "index of the file": index_file,
        "index with the images": index_dataset,
        "the same again": index_dataset,
    }
    with tempfile.TemporaryDirectory() as temporary:
        for name, job in jobs.items():
            cache = Path(temporary) / job.__name__
            results[name] = "{:.2f} s, {:,.0f} MB".format(*in_fresh_process(timed, job, folder, cache))
        results["index on disk"] = f"{sum(file.stat().st_size for file in cache.rglob('*.*')) / 1e6:.1f} MB"
        pickled = in_fresh_process(pickled_split, folder, cache)
        results["sent to a worker"] = f"{len(pickled):,} bytes"
        results["a worker's own copy"] = f"{in_fresh_process(worker_growth, pickled):.1f} MB"
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--images", type=int, default=118_000)
    parser.add_argument("--write_only", action="store_true", help="write the datasets and stop")
    parser.add_argument("--formats", action="store_true", help="measure the other formats instead of COCO JSON")
    args = parser.parse_args()
    if args.formats:
        compare_formats(make_folder(args.folder), [args.images // 10, args.images])
        return
    folders = {count: args.folder / f"{count}-images" for count in (args.images // 10, args.images)}
    for count, folder in folders.items():
        if not annotation_file(folder, "val").exists():
            shutil.rmtree(folder, ignore_errors=True)
            in_fresh_process(write_split, folder, "train", count)
            in_fresh_process(write_split, folder, "val", 10)
    if not args.write_only:
        small, large = map(measure, folders.values())
        header = ["", *(f"{count:,} images" for count in folders)]
        print(format_table([header, *([name, small[name], large[name]] for name in small)]))


if __name__ == "__main__":
    main()
