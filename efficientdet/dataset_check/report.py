"""The HTML report of `check`: one self-contained page, with plots and with images as the network will see them."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from efficientdet.common import html
from efficientdet.common.drawing import draw_boxes
from efficientdet.config.recipes import augmentation_params
from efficientdet.config.settings import Settings, dataset_name
from efficientdet.data.dataset import CocoDataset
from efficientdet.data.dataset_index import Split
from efficientdet.data.problems import Problem
from efficientdet.data.transforms import Resizer, build_augmenter
from efficientdet.dataset_check.summary import MAX_RECORDS_SHOWN, DatasetSummary
from efficientdet.model.autoanchor import COVERAGE_IOU, best_ious

if TYPE_CHECKING:
    from matplotlib.axes import Axes

IMAGES_PER_GALLERY = 6
MAX_POINTS_PLOTTED = 2000


def write_report(path: Path, summary: DatasetSummary, settings: Settings) -> None:
    """Write `summary` to `path` as HTML. `settings` decide how the example images are augmented."""
    index = summary.index
    spec = summary.spec
    split_header, *splits = summary.split_rows()
    class_header, *classes = summary.class_rows()
    counts = index.splits["train"].class_counts()
    classes = [[*row[:2], html.bar(n / counts.max(), row[2]), *row[3:]] for row, n in zip(classes, counts, strict=True)]
    sizes = np.random.default_rng(0).permutation(summary.box_sizes)[:MAX_POINTS_PLOTTED]
    plots = [
        html.plot(partial(_plot_box_sizes, sizes, summary), "Training boxes and anchors, in input pixels."),
        html.plot(
            partial(_plot_anchor_ious, sizes, summary),
            f"Each box's IoU with the anchor of the most similar shape. {COVERAGE_IOU} or more counts as covered.",
        ),
        html.plot(partial(_plot_centers, index.splits["train"]), "The centers of the training boxes."),
        html.plot(partial(_plot_boxes_per_image, index.splits["train"]), "The number of boxes per training image."),
    ]
    resizer = Resizer(spec.image_size, spec.mean)
    galleries = {f"Images of {name}": CocoDataset(index, name, resizer=resizer) for name in index.splits}
    params = augmentation_params(settings, index.splits["train"].mosaic_fraction(spec.image_size))
    if augmenter := build_augmenter(params, spec.image_size, spec.mean):
        galleries["Images of train, augmented"] = CocoDataset(index, augmenter=augmenter, seed=settings.seed)
    html.write_page(
        path,
        f"Dataset check: {' + '.join(map(dataset_name, settings.data_sources))}",
        html.paragraph(f"Layout: {index.layout}. The counts include only what training would use."),
        html.section("Problems", *(map(_problem_html, summary.problems) if summary.problems else ["None was found."])),
        html.section("Splits and classes", html.table(split_header, splits), html.table(class_header, classes)),
        _sources_section(summary) if summary.sources else "",
        html.section("Boxes and anchors", *map(html.paragraph, summary.box_lines()), html.gallery(plots)),
        *(html.section(title, html.gallery(_example_figures(dataset), 320)) for title, dataset in galleries.items()),
    )


def _sources_section(summary: DatasetSummary) -> html.Html:
    source_header, *sources = summary.source_rows()
    class_header, *classes = summary.source_class_rows()
    return html.section(
        "Sources",
        html.table(source_header, sources, 2),
        html.paragraph("A masked class is left out of the loss and of scoring, for the images of that source."),
        html.table(class_header, classes),
    )


def _problem_html(problem: Problem) -> html.Html:
    count = f" ({problem.count:,})" if problem.records else ""
    heading = html.tag("strong", f"{problem.severity.capitalize()}: {problem.message}{count}.")
    records = html.bullets(problem.records)
    if len(problem.records) > MAX_RECORDS_SHOWN // 4:
        records = html.tag("details", html.tag("summary", f"Show {len(problem.records):,}"), records)
    file = html.tag("code", problem.file) if problem.file else ""
    return html.tag("div", html.paragraph(heading, f" {problem.fix} ", file), records)


def _example_figures(dataset: CocoDataset) -> Iterator[html.Html]:
    for index in _choose_examples(dataset.split):
        sample = dataset[index]
        captions = [dataset.classes[label] for label in sample.labels]
        drawn = draw_boxes(sample.image, sample.boxes, captions, sample.labels)
        yield html.image_figure(drawn, dataset.split.file_name(index))


def _choose_examples(split: Split) -> list[int]:
    """Choose an image of each source and of each of the rarest classes, then others at random."""
    rng = np.random.default_rng(0)
    counts = split.class_counts()
    rarest = [label for label in np.argsort(counts).tolist() if counts[label]][: IMAGES_PER_GALLERY - 2]
    examples = [int(rng.choice(split.box_image_indices()[(split.labels == label) & ~split.crowd])) for label in rarest]
    shuffled = rng.permutation(len(split))
    per_source = [shuffled[split.images_of_source(number)[shuffled]][:1] for number in range(len(split.sources))]
    chosen = np.concatenate([*per_source, examples, shuffled[:IMAGES_PER_GALLERY]]).astype(int)
    return list(dict.fromkeys(chosen.tolist()))[:IMAGES_PER_GALLERY]


def _plot_box_sizes(sizes: np.ndarray, summary: DatasetSummary, axes: "Axes") -> None:
    spec = summary.spec
    anchors = np.concatenate(
        [np.array(spec.anchors.shapes()) * 2**level for level in range(3, 3 + spec.size.num_levels)]
    )
    axes.scatter(sizes[:, 0], sizes[:, 1], s=6, alpha=0.35, linewidths=0, label="boxes", rasterized=True)
    axes.scatter(anchors[:, 0], anchors[:, 1], s=18, marker="+", color="black", linewidths=0.8, label="anchors")
    axes.set(xscale="log", yscale="log", xlabel="width", ylabel="height")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter("")
    axes.legend()


def _plot_anchor_ious(sizes: np.ndarray, summary: DatasetSummary, axes: "Axes") -> None:
    edges = np.linspace(0, 1, 41).tolist()
    axes.hist(best_ious(sizes, summary.spec), edges, label="anchors used in training")
    if summary.initial_spec != summary.spec:
        axes.hist(best_ious(sizes, summary.initial_spec), edges, histtype="step", color="black", label="before fitting")
        axes.legend(loc="upper left")
    axes.axvline(COVERAGE_IOU, color="gray", linestyle=":")
    axes.set(
        xlabel="IoU", ylabel="boxes" if len(sizes) == len(summary.box_sizes) else f"boxes ({len(sizes):,} sampled)"
    )


def _plot_centers(split: Split, axes: "Axes") -> None:
    centers = ((split.boxes[:, :2] + split.boxes[:, 2:]) / 2 / split.sizes[split.box_image_indices()])[~split.crowd]
    counts = np.histogram2d(centers[:, 1], centers[:, 0], 24, [(0, 1), (0, 1)])[0]
    axes.figure.colorbar(axes.imshow(counts, "Blues", extent=(0, 1, 1, 0), aspect="auto"), label="boxes")
    axes.set(xlabel="x / image width", ylabel="y / image height")


def _plot_boxes_per_image(split: Split, axes: "Axes") -> None:
    counts = split.boxes_per_image()
    step = counts.max() // 50 + 1
    axes.hist(counts, (np.arange(0, counts.max() + step + 1, step) - 0.5).tolist())
    axes.set(xlabel="boxes per image", ylabel="images")
