"""Loading the checkpoint of `--teacher`, and saying what it can teach."""

from dataclasses import replace
from pathlib import Path

from efficientdet.common.console import format_list, log
from efficientdet.config.resolved_settings import ResolvedSettings
from efficientdet.data.index.similarity import hash_file
from efficientdet.errors import InputError
from efficientdet.model.efficientdet import EfficientDet
from efficientdet.training.parallel.distributed import World
from efficientdet.training.semi_supervised.teacher import Teacher
from efficientdet.weights.checkpoint import load_checkpoint


def load_teacher(file: Path, student: EfficientDet, settings: ResolvedSettings, world: World) -> Teacher:
    """Return the teacher in `file` for `student`, in a run with `settings` on the ranks of `world`.

    Raises:
        InputError: The file cannot be read, or it has none of the student's classes.
    """
    checkpoint = world.broadcast_from_main(lambda: replace(load_checkpoint(file), training=None))
    network = checkpoint.network()
    classes = student.spec.classes
    mirrors = settings.augmentation["flip"] > 0 and checkpoint.settings.get("flip") != 0
    teacher = Teacher(network, classes, mirrors, settings, world)
    unknown = [repr(name) for name, is_known in zip(classes, teacher.known_classes, strict=True) if not is_known]
    if len(unknown) == len(classes):
        raise InputError(
            f"{file}: the teacher has none of the dataset's classes ({format_list(unknown)}). It has "
            f"{format_list(repr(name) for name in network.spec.classes if name)}. Choose another --teacher, or rename "
            "the classes with --class_map."
        )
    log.info(
        "Teacher: %s with %s, input size %dx%d", network.spec.size.name, network.spec.backbone, *network.spec.image_size
    )
    if unknown:
        log.warning("The teacher lacks these classes, so only their labels teach them: %s.", format_list(unknown))
    if _num_parameters(network) <= _num_parameters(student) and _resolution(network) <= _resolution(student):
        log.warning(
            "The teacher is no larger than the student, in its parameters and its input. Unless it was trained longer "
            "or on more labels, it is no better than the student will be. Use a larger model as --teacher."
        )
    return teacher


def hash_teacher(file: Path, world: World) -> int | None:
    """Return a hash of `file` on all ranks of `world`, or None if it is gone. An overtaken teacher is not needed."""
    return world.broadcast_from_main(lambda: hash_file(file) if file.is_file() else None)


def _num_parameters(network: EfficientDet) -> int:
    """Without the class head, whose size only counts the classes."""
    return sum(parameter.numel() for part in (network.backbone, network.bifpn) for parameter in part.parameters())


def _resolution(network: EfficientDet) -> tuple[bool, int]:
    return network.spec.tile is not None, max(network.spec.image_size)
