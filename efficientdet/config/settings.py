"""The table of all settings, with their defaults, parsers, help texts and aliases."""

import difflib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from efficientdet.config import parsers
from efficientdet.config.sizes import MODEL_OF_COEF
from efficientdet.errors import InputError

SIZE_KEYS = frozenset({"model", "compound_coef"})  # two ways to name the model size
AUTO_KEYS = frozenset({"image_size", "tile"})  # For these, `auto` is a value that differs from the default.

# Other names for settings, accepted in flags, YAML files and Python. Saved files use the canonical name, on the right.
ALIASES = {
    "epochs": "num_epochs",
    "batch": "batch_size",
    "imgsz": "image_size",
    "patience": "es_patience",
    "weights": "load_weights",
    "iou": "nms_threshold",
}
# What to say about keys that users know from other tools, but that are not settings.
_KEY_HINTS = {
    "half": "Set precision to fp16 instead.",
    "conf": "Only prediction has a confidence threshold: it is the flag --conf of `predict`.",
}

MAX_PROJECT_NAME_BYTES = 120  # of a name that is joined from those of several sources
# Folders that hold a part of a dataset, and so do not name it.
_PART_OF_DATASET = re.compile(r"(?i)annotations?|labels|images|(train|val|valid|validation|test)\d*")

# What happens when a resumed run gets a new value:
# "free" continues the run, "stage" starts a new stage of it, and "fixed" is an error that asks for a new run.
Change = Literal["free", "stage", "fixed"]


@dataclass(frozen=True)
class Option:
    """How one setting is parsed and documented."""

    group: str  # its section in the help
    parse: parsers.Parser
    metavar: str
    help: str
    change: Change
    short: str | None  # the short flag, such as "-c"
    unset: str  # what the value None means, for the help


def _group(name: str, default_change: Change) -> Any:
    """Return a function that declares the fields of the group `name`. A tuple as `parse` lists the choices."""

    def option(
        default: Any,
        parse: parsers.Parser | tuple[str, ...],
        metavar: str,
        help: str,
        *,
        short: str | None = None,
        unset: str = "auto",
        change: Change = default_change,
    ) -> Any:
        if isinstance(parse, tuple):
            metavar = "|".join(parse)
            parse = parsers.choice(*parse)
        return field(default=default, metadata={"option": Option(name, parse, metavar, help, change, short, unset)})

    return option


_data = _group("Data", "free")
_model = _group("Model", "fixed")
_training = _group("Training", "stage")
_augment = _group("Augmentation", "stage")
_hardware = _group("Hardware", "free")
_run = _group("Run", "free")


# fmt: off
@dataclass(frozen=True)
class Settings:
    """The parsed settings, as the user requested them. None means: choose from the data, the machine or the recipe."""

    data: Path | tuple[Path, ...] | None = _data(
        None, parsers.paths, "PATH", "The dataset: a folder, a .zip file, a data.yaml or an annotation file. Repeat "
        "the flag, or give a list, to use several sources.", unset="data_path/project_name")
    train_only: Path | tuple[Path, ...] | None = _data(
        None, parsers.paths, "PATH", "A source that is trained on and never validates, such as synthetic images. It is "
        "one of the sources in data, or a further one. Repeat the flag, or give a list, for several.", unset="none")
    project_name: str | None = _data(
        None, parsers.text, "NAME", "The name of the dataset folder in data_path, and of the runs' folder in "
        "saved_path.", unset="the dataset's name")
    data_path: Path = _data(Path("datasets"), parsers.path, "DIR", "The folder that contains the datasets.")
    train_set: str | None = _data(None, parsers.text, "NAME", "The name of the training split.")
    val_set: str | None = _data(None, parsers.text, "NAME", "The name of the validation split.")
    test_set: str | None = _data(None, parsers.text, "NAME", "The name of the test split, for `eval --split test`.")
    obj_list: tuple[str, ...] | None = _data(
        None, parsers.names, "A,B", "The names of the classes to train on.", unset="all", change="fixed")
    class_map: dict[str, str | None] | None = _data(
        None, parsers.class_map, "OLD=NEW,...", "Rename classes, before obj_list selects them. Classes with the same "
        "new name are merged, and an empty new name drops the class.", unset="none")
    fixes: Path | tuple[Path, ...] | None = _data(
        None, parsers.paths_or_none, "FILE|none", "Correct labels with the fixes.json that the report of `check -w` "
        "saves. Repeat the flag, or give a list, for several.", unset="none")
    partial_labels: bool | None = _data(
        None, parsers.boolean, "BOOL", "Mask the classes that a source does not list, in the loss and in scoring. "
        "False treats them as background in its images.", unset="on with several sources")
    exif: str = _data(
        "auto", ("auto", "apply", "ignore"), "", "Whether the dataset's photos were labeled upright (apply) or without "
        "their EXIF rotation (ignore). auto decides from the labeling tool, the declared sizes and the boxes.")
    ignore_difficult: bool = _data(
        False, parsers.boolean, "BOOL", "Treat objects that are marked as difficult, as in Pascal VOC, like crowd "
        "regions: they are not trained on, and scoring ignores them.")
    num_workers: int | None = _data(
        None, parsers.integer(0, 256), "N", "The number of data loader worker processes per device.", short="-n")
    cache: str = _data("auto", ("auto", "ram", "disk", "none"), "", "Where to cache decoded images.")
    cache_dir: Path | None = _data(
        None, parsers.path, "DIR", "The folder for dataset indexes, decoded images and downloaded weights.",
        unset="~/.cache/efficientdet")

    model: str | None = _model(
        None, parsers.model, "NAME", "The model size: d0 to d7 or d7x, or lite0 to lite4 or lite3x. The Lite models "
        "are made for int8 and for mobile and edge devices.", unset="from the checkpoint, else d0")
    compound_coef: int | None = _model(
        None, parsers.integer(0, max(MODEL_OF_COEF)), "N", "The model size as a number, instead of model: 0 to 7 are "
        "d0 to d7, and 8 is d7x.", short="-c", unset="none")
    backbone: str | None = _model(
        None, parsers.text, "NAME", "The name of a timm model that has feature maps at strides 8, 16 and 32.",
        unset="the EfficientNet of the model size")
    image_size: tuple[int, int] | Literal["auto"] | None = _model(
        None, parsers.or_auto(parsers.image_size), "N|WxH|auto", "The input size (resolution) in pixels. Images are "
        "letterboxed: resized to fit, then padded. auto keeps the model's resolution, and takes the aspect ratio of "
        "the dataset to avoid the padding.", unset="chosen from the model size and the dataset")
    tile: int | Literal["auto"] | None = _model(
        None, parsers.or_auto(parsers.tile), "N|auto", "Train on windows of N x N pixels of large images, and validate "
        "and predict with tiles of that size. auto chooses N from the box sizes, and 0 turns tiling off.",
        unset="from the checkpoint; tiles if the objects need them and image_size is not given")
    pretrained: str = _model(
        "auto", ("auto", "coco", "imagenet", "none"), "", "The pretrained weights to start from. auto uses coco, or "
        "imagenet if those cannot be downloaded. Only none trains from scratch.")
    load_weights: Path | None = _model(
        None, parsers.path, "FILE|last", "Fine-tune from this checkpoint of this project, YAED or effdet. A run "
        "folder means its best.pth. `last` resumes the newest run.", short="-w", unset="none", change="free")
    mean: tuple[float, ...] | None = _model(
        None, parsers.color(positive=False), "R,G,B", "The mean for input normalization, on a scale of 0 to 1.",
        unset="from the backbone")
    std: tuple[float, ...] | None = _model(
        None, parsers.color(positive=True), "R,G,B", "The standard deviation for input normalization, on a scale of 0 "
        "to 1.", unset="from the backbone")
    anchor_scale: float | None = _model(
        None, parsers.number(0.01, 64), "X", "The base anchor size, as a multiple of the feature map's stride.",
        unset="fitted to the data")
    anchors_scales: tuple[float, ...] | None = _model(
        None, parsers.anchor_scales, "LIST", "The anchor sizes at each location, as multiples of anchor_scale.",
        unset="fitted to the data")
    anchors_ratios: tuple[tuple[float, float], ...] | None = _model(
        None, parsers.anchor_ratios, "LIST", "The anchor aspect ratios at each location, as (width, height) factors.",
        unset="fitted to the data")
    max_detections: int | None = _model(
        None, parsers.integer(1, 100_000), "N", "The maximum number of detections per image.",
        unset="100, or more for crowded images", change="free")
    nms_threshold: float | None = _model(
        None, parsers.number(0, 1), "IOU", "The NMS IoU threshold. Non-maximum suppression keeps one of the boxes of "
        "a class that overlap by more than this.",
        unset="from the checkpoint; 0.6 in a new run, or 0.5 with the paper recipe", change="free")

    recipe: str = _training(
        "default", ("default", "paper"), "", "The training recipe, which chooses the loss and the hyperparameters. "
        "default is for fine-tuning, and paper follows the EfficientDet paper.", change="fixed")
    num_epochs: int | None = _training(None, parsers.integer(1), "N", "The total number of epochs, over all stages.")
    batch_size: int = _training(
        8, parsers.integer(1, 65536), "N", "The global batch size: images per optimizer step, over all devices. If "
        "it is not given, a new run uses the default once per device, so 32 on four GPUs.")
    optim: str | None = _training(None, ("adamw", "sgd"), "", "The optimizer.")
    lr: float | None = _training(None, parsers.number(0, above=True), "X", "The peak learning rate, after the warm-up.")
    backbone_lr_factor: float | None = _training(
        None, parsers.number(0), "X", "The learning rate of the backbone, as a multiple of lr.")
    weight_decay: float | None = _training(
        None, parsers.number(0), "X", "The weight decay. It applies only to convolution weights.")
    warmup_epochs: float | None = _training(
        None, parsers.number(0), "X", "The length of the learning rate warm-up, in epochs.")
    ema_decay: float | None = _training(
        None, parsers.number(0, 1), "X", "The decay of the exponential moving average (EMA) of the weights. 0 turns "
        "EMA off.")
    clip_norm: float = _training(
        10.0, parsers.number(0, above=True), "X", "The maximum gradient norm, for gradient clipping.")
    head_only: bool = _training(
        False, parsers.boolean, "BOOL", "Freeze the backbone and the BiFPN, and train only the heads.")
    freeze_bn: bool | None = _training(None, parsers.boolean, "BOOL", "Freeze the pretrained BatchNorm statistics.")
    unlabeled: Path | tuple[Path, ...] | None = _training(
        None, parsers.paths_or_none, "PATH|none", "Also learn from unlabeled images (semi-supervised learning), "
        "which the model pseudo-labels as it trains: a folder, a glob pattern or a video. Repeat the flag, or give a "
        "list, for several.", unset="none")
    teacher: Path | tuple[()] | None = _training(
        None, parsers.path_or_none, "FILE|none", "Learn from the pseudo-labels of this larger checkpoint or run "
        "(distillation), on the labeled and the unlabeled images. Its classes are matched by name.", unset="none")
    share_class_weights: bool | None = _training(
        None, parsers.boolean, "BOOL", "Train one set of class weights for all anchors of a cell.")
    anchors_per_box: int | None = _training(
        None, parsers.integer(1, 100), "N", "The number of anchors that learn each box. The paper's recipe ignores it.")
    progressive_freezing: bool | None = _training(
        None, parsers.boolean, "BOOL", "Freeze the early layers of an EfficientNet backbone part of the way through "
        "training, which saves time.")
    seed: int = _training(
        0, parsers.integer(0), "N", "The random seed for weight initialization, data order and augmentation.",
        change="fixed")
    val_interval: int | None = _training(
        None, parsers.integer(1), "EPOCHS", "The number of epochs between validations.", change="free")
    es_patience: int = _training(
        0, parsers.integer(0), "N", "Early stopping: stop after N validations without a better mAP50-95. 0 turns it "
        "off.", change="free")
    es_min_delta: float = _training(
        0.0, parsers.number(0, 1), "X", "Early stopping: the minimum increase in mAP50-95 that counts as better.",
        change="free")

    augment: str | None = _augment(
        None, ("none", "light", "strong", "ramp"), "", "The data augmentation preset. ramp starts light, and is strong "
        "from epoch 20. The other augmentation settings override it.")
    flip: float | None = _augment(
        None, parsers.number(0, 1), "P", "The probability of a horizontal flip.",
        unset="from the preset, or 0 if a flip would falsify classes")
    vertical_flip: float | None = _augment(
        None, parsers.number(0, 1), "P", "The probability of a vertical flip.", unset="from the preset")
    scale_jitter: tuple[float, float] | None = _augment(
        None, parsers.scale_range, "LOW,HIGH", "The range of the random scale factor. An image that becomes larger "
        "than the input size is cropped.", unset="from the preset")
    color_jitter: float | None = _augment(
        None, parsers.number(0, 1), "X", "The maximum random change of brightness, contrast and saturation.",
        unset="from the preset")
    mosaic: float | None = _augment(
        None, parsers.number(0, 1), "P", "The probability of mosaic augmentation, which combines four images. It is "
        "turned off near the end of training.", unset="from the preset")
    object_crop: float | None = _augment(
        None, parsers.number(0, 1), "P", "The probability that an image of a mosaic is cropped around an object.",
        unset="from the preset")
    rotation: float | None = _augment(
        None, parsers.number(0, 45), "DEGREES", "The maximum random rotation. It ends with mosaic augmentation.",
        unset="from the preset")
    mixup: float | None = _augment(
        None, parsers.number(0, 1), "P", "The probability of mixup, which blends two images. It ends with mosaic "
        "augmentation.", unset="from the preset")

    device: str = _hardware("auto", parsers.device, "NAME", "The torch device, such as cpu, cuda, cuda:1 or mps.")
    devices: int | None = _hardware(
        None, parsers.integer(1, 1024), "N", "The number of devices for multi-GPU training with "
        "DistributedDataParallel (DDP). Each device gets one process.", unset="1")
    num_gpus: int | None = _hardware(
        None, parsers.integer(0, 1024), "N", "Like devices, but limited to the GPUs that the machine has. 0 selects "
        "the CPU.", unset="none")
    precision: str = _hardware(
        "auto", ("auto", "fp32", "bf16", "fp16"), "", "bf16 and fp16 use automatic mixed precision (AMP). auto selects "
        "the fastest precision that is safe on the device.")
    accumulate: int = _hardware(
        1, parsers.integer(1, 65536), "N", "Gradient accumulation: split each batch into N micro-batches to save "
        "memory. The batch size stays the same.")
    sync_bn: bool | None = _hardware(
        None, parsers.boolean, "BOOL", "SyncBatchNorm: compute BatchNorm statistics over all devices. It makes each "
        "step slower.", unset="when a device has fewer than 8 images")
    low_memory: bool = _hardware(
        False, parsers.boolean, "BOOL", "Activation checkpointing (gradient checkpointing): recompute activations in "
        "the backward pass to save memory.")
    compile: bool = _hardware(False, parsers.boolean, "BOOL", "Compile the model with torch.compile.")

    output: Path | None = _run(
        None, parsers.path, "DIR", "The run folder, for checkpoints and logs.",
        unset="a new folder in saved_path/project_name")
    resume: Path | bool = _run(
        False, parsers.path_or_boolean, "RUN", "Resume this run. Without a value, resume the run in output, or else "
        "the project's newest run. If there is none, start a new run.")
    saved_path: Path = _run(Path("logs"), parsers.path, "DIR", "The folder that contains the runs.")
    log_path: Path | None = _run(None, parsers.path, "DIR", "The folder for TensorBoard logs.", unset="the run folder")
    save_interval: int | None = _run(
        None, parsers.integer(1), "STEPS", "Also save the checkpoint last.pth every this many steps.", unset="none")
    save_time: float = _run(
        120.0, parsers.duration, "DURATION", "The maximum training time between checkpoints, in seconds or with a "
        "unit, such as 5m.")
    max_time: float | None = _run(
        None, parsers.duration, "DURATION", "A time limit for this command, such as 3h. When it is reached, save a "
        "checkpoint and exit. The schedule stays the same, so the run may need a resume.", unset="none")
    time_budget: float | None = _run(
        None, parsers.optional_duration, "DURATION", "Fit the whole schedule to this time, such as 30m, and end with a "
        "finished, validated model. num_epochs is then only an upper limit. 0 turns it off.", unset="none",
        change="stage")
    debug: bool = _run(False, parsers.boolean, "BOOL", "Save images of training batches with their predictions.")
    search: dict[str, Any] | None = _run(
        None, parsers.mapping, "BLOCK", "The hyperparameter search space of `tune` (YAML only).",
        unset="a small space around the defaults")
    # fmt: on

    @property
    def model_name(self) -> str | None:
        """The model size that `model` or `compound_coef` names, or None if neither is set."""
        return self.model or (None if self.compound_coef is None else MODEL_OF_COEF[self.compound_coef])

    @property
    def device_name(self) -> str:
        """The device that `device` and `num_gpus` ask for. `num_gpus: 0` means the CPU."""
        return "cpu" if self.num_gpus == 0 and self.device == "auto" else self.device

    @property
    def has_dataset(self) -> bool:
        """Whether `data` or `project_name` names a dataset."""
        return self.data is not None or self.project_name is not None

    @property
    def data_sources(self) -> tuple[Path, ...]:
        """The folders and files of the dataset, each once. Raises InputError if the settings name no dataset."""
        if self.data is not None:
            paths = as_paths(self.data)
        elif self.project_name is not None:
            paths = (self.data_path / self.project_name,)
        else:
            raise InputError("No dataset was named. Give --data DIR, or -p with a project's name or YAML file.")
        distinct: dict[str, Path] = {}
        for path in (*paths, *self.train_only_sources):
            distinct.setdefault(os.path.realpath(path), path)
        return tuple(distinct.values())

    @property
    def train_only_sources(self) -> tuple[Path, ...]:
        """The paths of `train_only`."""
        return as_paths(self.train_only)

    @property
    def uses_pseudo_labels(self) -> bool:
        """Whether `unlabeled` or `teacher` is set."""
        return bool(self.unlabeled or self.teacher)

    @property
    def resolved_data(self) -> Path | tuple[Path, ...]:
        """`data_sources` as a value of the setting `data`, which a run stores. One source is not a list."""
        sources = self.data_sources
        return sources[0] if len(sources) == 1 else sources

    @property
    def runs_folder(self) -> Path:
        """The folder of this project's runs. The name is sanitized, so that it cannot point outside `saved_path`."""
        name = self.project_name or "+".join(map(dataset_name, self.data_sources))
        if self.project_name is None and len(self.data_sources) > 1:
            name = os.fsencode(name)[:MAX_PROJECT_NAME_BYTES].decode(errors="ignore")
        return self.saved_path / (Path(name.replace("\\", "/")).name.strip(". ") or "project")


OPTIONS: dict[str, Option] = {setting.name: setting.metadata["option"] for setting in fields(Settings)}
DEFAULTS = Settings()


def as_paths(value: Path | tuple[Path, ...] | None) -> tuple[Path, ...]:
    """Return the paths in `value`, which is that of a setting such as `data`."""
    if value is None:
        return ()
    return value if isinstance(value, tuple) else (value,)


def dataset_name(path: Path) -> str:
    """Return the name of the dataset at `path`. A data.yaml or an annotation file is named after its folder."""
    path = path.resolve()
    if not os.path.isfile(path):  # noqa: PTH113  (Path.is_file raises on a long name)
        return path.name
    suffix = path.suffix.lower()
    if suffix == ".zip" or (suffix in (".yaml", ".yml") and path.stem not in ("data", "dataset")):
        return path.stem
    return next(folder.name for folder in path.parents if not _PART_OF_DATASET.fullmatch(folder.name))


def canonical_key(typed_key: object) -> str:
    """Return the name of the setting that `typed_key` means: hyphens become underscores, and an alias is resolved.

    An unknown key is not an error here. `parse_settings` reports it.
    """
    key = str(typed_key).strip().replace("-", "_")
    return ALIASES.get(key, key)


def aliases_of(key: str) -> list[str]:
    """Return the aliases of the setting `key`."""
    return [alias for alias, canonical in ALIASES.items() if canonical == key]


def describe_default(key: str) -> str:
    """Return the default of the setting `key`, as the help shows it."""
    default = getattr(DEFAULTS, key)
    return OPTIONS[key].unset if default is None else f"{default:g}" if isinstance(default, float) else str(default)


def parse_settings(raw: Mapping[str, Any], source: str = "") -> dict[str, Any]:
    """Parse the values in `raw`, and return them by canonical name. Unset values, such as None, are left out.

    Args:
        raw: Text or Python values, by any spelling of a setting's name.
        source: The file that they come from, for messages.

    Raises:
        InputError: A key is unknown, a value is invalid, or two names of one setting have different values.
    """
    prefix = f"{source}: " if source else ""
    parsed: dict[str, Any] = {}
    for typed_key, raw_value in raw.items():
        key = canonical_key(typed_key)
        if key not in OPTIONS:
            matches = difflib.get_close_matches(key.lower(), [*OPTIONS, *ALIASES], n=1, cutoff=0.5)
            hint = f"Did you mean '{matches[0]}'?" if matches else "`efficientdet train --help` lists the settings."
            raise InputError(f"{prefix}unknown setting {key!r}. {_KEY_HINTS.get(key, hint)}")
        if _is_unset(key, raw_value):
            continue
        value = parsers.parse_value(f"{prefix}{typed_key}", raw_value, OPTIONS[key].parse)
        if parsed.setdefault(key, value) != value:
            spellings = " and ".join(str(name) for name in raw if canonical_key(name) == key)
            raise InputError(f"{prefix}{key} is given twice with different values, as {spellings}. Keep one.")
    if parsed.keys() >= SIZE_KEYS and (other := MODEL_OF_COEF[parsed["compound_coef"]]) != parsed["model"]:
        raise InputError(
            f"{prefix}model is {parsed['model']}, but compound_coef (-c) is {parsed['compound_coef']}, which means "
            f"{other}. Keep one."
        )
    return parsed


def override_settings(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values of `old`, overridden by those of `new`. Each of `SIZE_KEYS` overrides the other too."""
    replaced = SIZE_KEYS if SIZE_KEYS & new.keys() else frozenset()
    return {**{key: value for key, value in old.items() if key not in replaced}, **new}


def with_model_name(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the parsed `values` with `model` instead of `compound_coef`, so that two sets of them can be compared."""
    coef = values.get("compound_coef")
    return dict(values) if coef is None else override_settings(values, {"model": MODEL_OF_COEF[coef]})


def serialize_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Convert `values` to plain types for YAML and checkpoints. `parse_settings` reads them back.

    Paths become absolute, and None is left out.
    """

    def serialize(value: Any) -> Any:
        if isinstance(value, Path):
            return str(value.resolve())
        return [serialize(item) for item in value] if isinstance(value, tuple) else value

    return {key: serialize(value) for key, value in values.items() if value is not None}


def _is_unset(key: str, value: Any) -> bool:
    if value is None or (isinstance(value, str) and value.strip().lower() in ("", "~", "null")):
        return True
    # "auto" is also a valid name or path, so it does not unset those settings.
    is_free_text = OPTIONS[key].parse in (parsers.text, parsers.path, parsers.paths, parsers.names)
    auto_is_default = getattr(DEFAULTS, key) is None and not is_free_text and key not in AUTO_KEYS
    return auto_is_default and isinstance(value, str) and value == parsers.AUTO
