"""Every setting of a run, with its default, its parser and its help."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from efficientdet.config import parsers as v
from efficientdet.errors import InputError

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

# What a new value means for a run that is resumed:
# "free" leaves the run as it is, "stage" starts a new stage of it, and "fixed" needs a new run.
Change = Literal["free", "stage", "fixed"]


@dataclass(frozen=True)
class Option:
    group: str
    parse: v.Parser
    metavar: str
    help: str
    change: Change
    short: str | None
    unset: str  # what None means, for the help


def _group(name: str, usual: Change) -> Any:
    def option(
        default: Any, parse: v.Parser | tuple[str, ...], metavar: str, help: str,
        *, short: str | None = None, unset: str = "auto", change: Change = usual,
    ) -> Any:  # fmt: skip
        if isinstance(parse, tuple):
            metavar = "|".join(parse)
            parse = v.choice(*parse)
        return field(default=default, metadata={"option": Option(name, parse, metavar, help, change, short, unset)})

    return option


_data, _model = _group("Data", "free"), _group("Model", "fixed")
_training, _augment = _group("Training", "stage"), _group("Augmentation", "stage")
_hardware, _run = _group("Hardware", "free"), _group("Run", "free")


# fmt: off
@dataclass(frozen=True)
class Settings:
    """Parsed values. None leaves the choice to the data, the machine or the recipe."""

    data: Path | None = _data(
        None, v.path, "DIR", "The dataset's folder. In a YAML, relative to that file.", unset="data_path/project_name")
    project_name: str | None = _data(
        None, v.text, "NAME", "Names the dataset in data_path and the runs in saved_path.", unset="the folder's name")
    data_path: Path = _data(Path("datasets"), v.path, "DIR", "The folder that holds datasets.")
    train_set: str | None = _data(None, v.text, "NAME", "The split to train on.")
    val_set: str | None = _data(None, v.text, "NAME", "The split to validate on.")
    test_set: str | None = _data(None, v.text, "NAME", "The split that `eval --split test` scores.")
    obj_list: tuple[str, ...] | None = _data(
        None, v.names, "A,B", "The classes to train, by name.", unset="all", change="fixed")
    num_workers: int | None = _data(None, v.integer(0, 256), "N", "Loader processes for each device.", short="-n")
    cache: str = _data("auto", ("auto", "ram", "disk", "none"), "", "Where decoded images are kept.")
    cache_dir: Path | None = _data(
        None, v.path, "DIR", "For indexes, decoded images and downloads.", unset="~/.cache/efficientdet")

    compound_coef: int | None = _model(
        None, v.integer(0, 8), "N", "The size: 0 to 7 are D0 to D7, and 8 is D7x.", short="-c",
        unset="the checkpoint's, else 0")
    backbone: str | None = _model(
        None, v.text, "NAME", "A timm model with features at strides 8, 16 and 32.", unset="the size's EfficientNet")
    image_size: tuple[int, int] | None = _model(
        None, v.image_size, "N|WxH", "The canvas that images are fitted to.", unset="the size's own")
    pretrained: str = _model(
        "auto", ("auto", "coco", "imagenet", "none"), "", "Starting weights. auto takes the first that can be had.")
    load_weights: Path | None = _model(
        None, v.path, "FILE|last", "Start from this checkpoint (ours, YAED's or effdet's). `last` carries on the "
        "newest run.", short="-w", unset="none", change="free")
    mean: tuple[float, ...] | None = _model(
        None, v.color(above=False), "R,G,B", "Subtracted from pixels, on a scale of 0 to 1.", unset="the backbone's")
    std: tuple[float, ...] | None = _model(
        None, v.color(above=True), "R,G,B", "Divides pixels, on a scale of 0 to 1.", unset="the backbone's")
    anchor_scale: float | None = _model(
        None, v.number(0.01, 64), "X", "The side of the smallest anchor, in strides.", unset="fitted to the data")
    anchors_scales: tuple[float, ...] | None = _model(
        None, v.anchor_scales, "LIST", "Multiples of anchor_scale at each cell.", unset="fitted to the data")
    anchors_ratios: tuple[tuple[float, float], ...] | None = _model(
        None, v.anchor_ratios, "LIST", "(width, height) factors at each cell.", unset="fitted to the data")
    max_detections: int | None = _model(
        None, v.integer(1, 100_000), "N", "Detections kept for an image.", unset="100, or more for crowded data",
        change="free")
    nms_threshold: float | None = _model(
        None, v.number(0, 1), "IOU", "Boxes of one class that overlap by more are merged.",
        unset="the checkpoint's; 0.6 in a new run, or 0.5 by the paper's recipe", change="free")

    recipe: str = _training(
        "default", ("default", "paper"), "", "The fine-tuning recipe, or the paper's.", change="fixed")
    num_epochs: int | None = _training(None, v.integer(1), "N", "Passes over the data, counting every stage.")
    batch_size: int = _training(8, v.integer(1, 65536), "N", "Images in a step, over all devices.")
    optim: str | None = _training(None, ("adamw", "sgd"), "", "The optimizer.")
    lr: float | None = _training(None, v.number(0, above=True), "X", "The peak learning rate.")
    backbone_lr_factor: float | None = _training(None, v.number(0), "X", "The backbone's share of lr.")
    weight_decay: float | None = _training(None, v.number(0), "X", "On convolution kernels only.")
    warmup_epochs: float | None = _training(None, v.number(0), "X", "The length of the learning rate's rise.")
    ema_decay: float | None = _training(None, v.number(0, 1), "X", "Of the averaged weights; 0 turns them off.")
    clip_norm: float = _training(10.0, v.number(0, above=True), "X", "The largest gradient norm.")
    head_only: bool = _training(False, v.boolean, "BOOL", "Freeze the backbone and the BiFPN.")
    freeze_bn: bool | None = _training(None, v.boolean, "BOOL", "Keep pretrained BatchNorm statistics.")
    seed: int = _training(0, v.integer(0), "N", "Fixes new weights, data order and augmentation.", change="fixed")
    val_interval: int | None = _training(None, v.integer(1), "EPOCHS", "Between validations.", change="free")
    es_patience: int = _training(
        0, v.integer(0), "N", "Stop after N validations without a better AP; 0 never stops.", change="free")
    es_min_delta: float = _training(0.0, v.number(0, 1), "AP", "The least gain that counts as better.", change="free")

    augment: str | None = _augment(None, ("none", "light", "strong"), "", "A preset for the settings below.")
    flip: float | None = _augment(None, v.number(0, 1), "P", "The chance of a left-right flip.", unset="by preset")
    vertical_flip: float | None = _augment(
        None, v.number(0, 1), "P", "The chance of a top-bottom flip.", unset="by preset")
    scale_jitter: tuple[float, float] | None = _augment(
        None, v.scale_range, "LOW,HIGH", "The range of random zoom; what overflows is cropped.", unset="by preset")
    color_jitter: float | None = _augment(
        None, v.number(0, 1), "X", "The largest change of brightness, contrast and saturation.", unset="by preset")
    mosaic: float | None = _augment(
        None, v.number(0, 1), "P", "The chance of four images in one. Off near the end of a run.", unset="by preset")

    device: str = _hardware("auto", v.device, "NAME", "auto, cpu, cuda, cuda:1, mps, ...")
    devices: int | None = _hardware(None, v.integer(1, 1024), "N", "Processes to start, one a device.", unset="1")
    num_gpus: int | None = _hardware(
        None, v.integer(0, 1024), "N", "As devices, but at most the GPUs that there are; 0 is the CPU.", unset="none")
    precision: str = _hardware("auto", ("auto", "fp32", "bf16", "fp16"), "", "auto is the fastest that is safe.")
    accumulate: int = _hardware(1, v.integer(1, 65536), "N", "Cut each batch into N passes, to save memory.")
    sync_bn: bool | None = _hardware(
        None, v.boolean, "BOOL", "BatchNorm over all devices.", unset="when a device has fewer than 8 images")
    low_memory: bool = _hardware(False, v.boolean, "BOOL", "Recompute activations instead of keeping them.")
    compile: bool = _hardware(False, v.boolean, "BOOL", "Use torch.compile.")

    output: Path | None = _run(None, v.path, "DIR", "The run folder.", unset="a new one in saved_path/project_name")
    resume: Path | bool = _run(
        False, v.run_or_switch, "RUN", "Carry a run on. Alone: the one in output, else the project's newest, else a "
        "new one.")
    saved_path: Path = _run(Path("logs"), v.path, "DIR", "The folder that holds runs.")
    log_path: Path | None = _run(None, v.path, "DIR", "For TensorBoard's events.", unset="the run folder")
    save_interval: int | None = _run(None, v.integer(1), "STEPS", "Also save last.pth this often.", unset="none")
    save_time: float = _run(120.0, v.duration, "DURATION", "The most training time between saves, in seconds or as 5m.")
    max_time: float | None = _run(None, v.duration, "DURATION", "Save and exit after, say, 3h.", unset="none")
    debug: bool = _run(False, v.boolean, "BOOL", "Write pictures of training batches with predictions.")
    search: dict[str, Any] | None = _run(
        None, v.mapping, "BLOCK", "The space that `tune` searches (YAML only).", unset="a small one")
    # fmt: on

    @property
    def data_folder(self) -> Path:
        if self.data is not None:
            return self.data
        if self.project_name is None:
            raise InputError("No dataset was named. Give --data DIR, or -p with a project's name or YAML file.")
        return self.data_path / self.project_name

    @property
    def runs_folder(self) -> Path:
        """Where this project's runs are. The name is users' text, so it cannot lead out of `saved_path`."""
        name = self.project_name or self.data_folder.resolve().name
        return self.saved_path / (Path(name.replace("\\", "/")).name.strip(". ") or "project")


OPTIONS: dict[str, Option] = {each.name: each.metadata["option"] for each in fields(Settings)}
DEFAULTS = Settings()


def parse_settings(raw: Mapping[str, Any], source: str = "") -> dict[str, Any]:
    """The parsed value of each setting that `raw` gives. `source` names the file, for messages."""
    parsed = {}
    for typed_key, value in raw.items():
        key = str(typed_key).strip().replace("-", "_")
        where = f"{source}: " if source else ""
        if key not in OPTIONS:
            nearest = difflib.get_close_matches(key.lower(), OPTIONS, 1, 0.5)
            mend = f"Did you mean '{nearest[0]}'?" if nearest else "`efficientdet train --help` lists the settings."
            raise InputError(f"{where}unknown setting {key!r}. {mend}")
        if key in parsed:
            raise InputError(f"{where}{key} is given twice. Keep one.")
        if _is_unset(key, value):
            continue
        try:
            parsed[key] = OPTIONS[key].parse(value)
        except ValueError as error:
            raise InputError(f"{where}{key} cannot be {repr(value)[:80]}: {error}.") from None
    return parsed


def _is_unset(key: str, value: Any) -> bool:
    if value is None or (isinstance(value, str) and value.strip().lower() in ("", "~", "null")):
        return True
    chosen_for_the_user = getattr(DEFAULTS, key) is None and OPTIONS[key].parse not in (v.text, v.path, v.names)
    return chosen_for_the_user and isinstance(value, str) and value == "auto"


def serialize_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Settings as YAML and checkpoints hold them, in a form that `parse_settings` reads back. Paths become absolute."""

    def plain(value: Any) -> Any:
        if isinstance(value, Path):
            return str(value.resolve())
        return [plain(item) for item in value] if isinstance(value, tuple) else value

    return {key: plain(value) for key, value in values.items() if value is not None}
