"""The check as one self-contained page, with plots and with pictures as the network will see them."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from efficientdet.common import html
from efficientdet.common.drawing import draw_boxes
from efficientdet.config.recipes import augmentation_params
from efficientdet.config.settings import Settings
from efficientdet.data.dataset import CocoDataset
from efficientdet.data.index import Split
from efficientdet.data.problems import Problem
from efficientdet.data.transforms import Resizer, build_augmenter
from efficientdet.dataset_check.summary import RECORDS_SHOWN, DatasetSummary
from efficientdet.model.autoanchor import COVERING_IOU, best_ious

if TYPE_CHECKING:
    from matplotlib.axes import Axes

PICTURES = 6  # in each gallery
POINTS_PLOTTED = 2000


def write_report(path: Path, inspection: DatasetSummary, settings: Settings) -> None:
    index, spec = inspection.index, inspection.spec
    (split_header, *splits), (class_header, *classes) = inspection.split_rows(), inspection.class_rows()
    counts = index.splits["train"].class_counts()
    classes = [[*row[:2], html.bar(n / counts.max(), row[2]), *row[3:]] for row, n in zip(classes, counts, strict=True)]
    sizes = np.random.default_rng(0).permutation(inspection.sizes)[:POINTS_PLOTTED]
    plots = [
        html.plot(partial(_plot_shapes, sizes, inspection), "Training boxes and anchors, in pixels on the canvas."),
        html.plot(
            partial(_plot_fit, sizes, inspection),
            f"Each box's IoU with the anchor nearest in shape. From {COVERING_IOU} it counts as covered.",
        ),
        html.plot(partial(_plot_centers, index.splits["train"]), "Where the centers of the training boxes lie."),
        html.plot(partial(_plot_crowding, index.splits["train"]), "How many boxes the training images have."),
    ]
    resizer = Resizer(spec.image_size, spec.mean)
    galleries = {f"Pictures of {name}": CocoDataset(index, name, resizer=resizer) for name in index.splits}
    params = augmentation_params(settings, index.splits["train"].mosaic_fraction(spec.image_size))
    if augmenter := build_augmenter(params, spec.image_size, spec.mean):
        galleries["Pictures of train, augmented"] = CocoDataset(index, augmenter=augmenter, seed=settings.seed)
    html.write_page(
        path,
        f"Dataset check: {index.splits['train'].root.name}",
        html.paragraph(f"Layout: {index.layout}. The counts are of what training would use."),
        html.section("Problems", *(map(_problem, inspection.problems) if inspection.problems else ["None was found."])),
        html.section("Splits and classes", html.table(split_header, splits), html.table(class_header, classes)),
        html.section("Boxes and anchors", *map(html.paragraph, inspection.box_lines()), html.gallery(plots)),
        *(html.section(title, html.gallery(_pictures(dataset), 320)) for title, dataset in galleries.items()),
    )


def _problem(problem: Problem) -> html.Html:
    count = f" ({problem.count:,})" if problem.records else ""
    heading = html.tag("strong", f"{problem.severity.capitalize()}: {problem.message}{count}.")
    records = html.bullets(problem.records)
    if len(problem.records) > RECORDS_SHOWN // 4:
        records = html.tag("details", html.tag("summary", f"Show {len(problem.records):,}"), records)
    return html.tag("div", html.paragraph(heading, f" {problem.mend} ", html.tag("code", problem.file)), records)


def _pictures(dataset: CocoDataset) -> Iterator[html.Html]:
    for image in _chosen(dataset.split):
        sample = dataset[image]
        captions = [dataset.classes[label] for label in sample.labels]
        drawn = draw_boxes(sample.image, sample.boxes, captions, sample.labels)
        yield html.image_figure(drawn, dataset.split.file_name(image))


def _chosen(split: Split) -> list[int]:
    """An image of each of the rarest classes, then others at random."""
    rng, counts, owners = np.random.default_rng(0), split.class_counts(), split.box_image_indices()
    rarest = [label for label in np.argsort(counts).tolist() if counts[label]][: PICTURES - 2]
    examples = [int(rng.choice(owners[(split.labels == label) & ~split.crowd])) for label in rarest]
    return list(dict.fromkeys([*examples, *rng.permutation(len(split))[:PICTURES].tolist()]))[:PICTURES]


def _plot_shapes(sizes: np.ndarray, inspection: DatasetSummary, axes: "Axes") -> None:
    spec = inspection.spec
    anchors = np.concatenate([np.array(spec.anchors.shapes()) * 2**level for level in range(3, 3 + spec.size.levels)])
    axes.scatter(sizes[:, 0], sizes[:, 1], s=6, alpha=0.35, linewidths=0, label="boxes", rasterized=True)
    axes.scatter(anchors[:, 0], anchors[:, 1], s=18, marker="+", color="black", linewidths=0.8, label="anchors")
    axes.set(xscale="log", yscale="log", xlabel="width", ylabel="height")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter("")
    axes.legend()


def _plot_fit(sizes: np.ndarray, inspection: DatasetSummary, axes: "Axes") -> None:
    edges = np.linspace(0, 1, 41).tolist()
    axes.hist(best_ious(sizes, inspection.spec), edges, label="as training uses them")
    if inspection.given != inspection.spec:
        axes.hist(best_ious(sizes, inspection.given), edges, histtype="step", color="black", label="before fitting")
        axes.legend(loc="upper left")
    axes.axvline(COVERING_IOU, color="gray", linestyle=":")
    axes.set(xlabel="IoU", ylabel="boxes" if len(sizes) == len(inspection.sizes) else f"boxes, of {len(sizes):,} drawn")


def _plot_centers(split: Split, axes: "Axes") -> None:
    centers = ((split.boxes[:, :2] + split.boxes[:, 2:]) / 2 / split.sizes[split.box_image_indices()])[~split.crowd]
    counts = np.histogram2d(centers[:, 1], centers[:, 0], 24, [(0, 1), (0, 1)])[0]
    axes.figure.colorbar(axes.imshow(counts, "Blues", extent=(0, 1, 1, 0), aspect="auto"), label="boxes")
    axes.set(xlabel="across", ylabel="down")


def _plot_crowding(split: Split, axes: "Axes") -> None:
    counts = split.boxes_per_image()
    step = counts.max() // 50 + 1
    axes.hist(counts, (np.arange(0, counts.max() + step + 1, step) - 0.5).tolist())
    axes.set(xlabel="boxes in an image", ylabel="images")
