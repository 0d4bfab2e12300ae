"""PseudoLabeler: the rounds in which a teacher labels images for the student.

A stage is divided into rounds. At the start of each, a teacher labels whole images without augmentation. During the
round, the student learns them as it learns labeled images, but with stronger augmentation. The teacher is the
checkpoint of `--teacher` for as long as that validates better than the student. Otherwise it is the student's own EMA,
after a burn-in. The pseudo-labels are saved in last.pth, so that a resumed run repeats the rest of the round exactly.
"""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from efficientdet import kernels
from efficientdet.common.console import format_count, log
from efficientdet.config.recipes import epoch_length
from efficientdet.config.resolved_settings import ResolvedSettings
from efficientdet.data.dataset import CocoDataset
from efficientdet.data.index.array_store import digest
from efficientdet.data.index.dataset_index import DatasetIndex
from efficientdet.errors import InputError
from efficientdet.inference.crop_cache import CropCache
from efficientdet.model.batch_norm import running_stats
from efficientdet.model.efficientdet import EfficientDet
from efficientdet.training.diagnostics import require_cache_for_tiles
from efficientdet.training.logger import TensorBoardWriter
from efficientdet.training.parallel.distributed import World
from efficientdet.training.run.resume import RunStart
from efficientdet.training.semi_supervised import pseudo_labels
from efficientdet.training.semi_supervised.board import log_pseudo_labels
from efficientdet.training.semi_supervised.fixed_teacher import hash_teacher, load_teacher
from efficientdet.training.semi_supervised.guard import Guard
from efficientdet.training.semi_supervised.pool import UNLABELED, Pool, load_unlabeled
from efficientdet.training.semi_supervised.pseudo_labels import PseudoLabels
from efficientdet.training.semi_supervised.student_set import PseudoLabeledPart, StudentSet
from efficientdet.training.semi_supervised.teacher import MAX_VALIDATION_IMAGES, Teacher, TeacherScore

NUM_ROUNDS = 8
BURN_IN_ROUNDS = 2
MIN_TEACHER_AP50 = 0.05  # Below this, its labels are noise.
DRAWS_PER_IMAGE = 2  # by the student in a round. With 1, labeling took a quarter of a run's time.
IMAGES_PER_ROUND = (64, 20_000)  # the limits of how many images of a pool are labeled at once
# Unlabeled images are drawn less often if they have a pseudo-label less than this often, relative to the validation
# images. Many are then unrelated or empty, so the few pseudo-labels are likely to be mistakes.
_FULL_TRUST_FROM = 0.5


@dataclass
class RoundState:
    """Where the rounds stand. last.pth stores the fields under these names."""

    number: int = -1  # of the current round, from 0
    step: int = 0  # at which it began
    fixed_score: dict[str, Any] | None = None  # the fields of the fixed teacher's `TeacherScore`
    fixed_hash: int | None = None  # of its file
    has_fixed_teacher: bool = False  # The student has not overtaken it yet.
    known_classes: list[bool] = field(default_factory=list)  # those of the teacher of the current pseudo-labels
    # A factor on how often unlabeled images are drawn. It never rises, because a model repeats what it was taught.
    trust: float = 1.0


class PseudoLabeler:
    """Provides the `student_set` of a run with `--unlabeled` or `--teacher`, and renews its pseudo-labels.

    Every rank has one, and all of them hold the same pseudo-labels.

    Args:
        settings: The settings of the run.
        start: What the run starts from.
        index: The dataset.
        train_set: The labeled images, with their cache filled.
        val_cache: The validation images, as the student sees them.
        world: This process's rank among all processes.
        saved: The `state_dict` of a resumed stage, or None.
    """

    def __init__(
        self,
        settings: ResolvedSettings,
        start: RunStart,
        index: DatasetIndex,
        train_set: CocoDataset,
        val_cache: CropCache,
        world: World,
        saved: dict[str, Any] | None,
    ) -> None:
        self.student_set = StudentSet(train_set, epoch_length(start.settings, len(train_set)))
        self._settings = settings
        self._world = world
        self._train_state = start.state
        self._train_set = train_set
        self._val_cache = val_cache
        self._state = (
            RoundState(**saved["round"]) if saved else RoundState(has_fixed_teacher=bool(start.settings.teacher))
        )
        self._guard = Guard(**saved["guard"]) if saved else Guard()
        self._val_fingerprint = start.fingerprints["val"]
        if saved and saved["val"] != self._val_fingerprint and not self._guard.has_tripped:
            self._guard = Guard()  # Scores on other validation labels cannot be compared with the new ones.
            self._state.fixed_score = None
        has_new_teacher = False
        if start.settings.teacher:
            fixed_hash = hash_teacher(start.settings.teacher, world) or self._state.fixed_hash
            has_new_teacher = saved is not None and fixed_hash != self._state.fixed_hash
            if has_new_teacher:
                log.warning("The teacher has changed since the last save, so it is scored again.")
                self._state = RoundState(has_fixed_teacher=True)
            self._state.fixed_hash = fixed_hash
        self.history = start.splits  # with the unlabeled images in it
        self._labels: dict[str, PseudoLabels] = {}  # by the name of their pool

        spec = start.network.spec
        self._pools: list[Pool] = []
        self._fixed: Teacher | None = None
        self._unlabeled_crops: CropCache | None = None  # for the EMA teacher; filled when that first needs it
        if start.settings.teacher and self._state.has_fixed_teacher:
            self._fixed = load_teacher(start.settings.teacher, start.network, settings, world)
        if start.settings.teacher:
            self._pools.append(Pool(index, train_set, spec.tile, is_labeled=True))
        if start.settings.unlabeled:
            split = load_unlabeled(start.settings, index, start.splits)
            if len(split):
                self._pools.append(Pool.of_unlabeled(split, index, train_set, spec.tile))
                self.history = self.history.after_pseudo_labeling(split)
                cache = self._pools[-1].dataset.image_cache
                require_cache_for_tiles([cache], [cache.fill(settings.cache, settings.cache_dir)], settings)
        self._fingerprint = digest(train_set.split.fingerprint(), *(pool.split.file_hashes for pool in self._pools))
        if len(set(world.all_gather(self._fingerprint))) > 1:
            raise InputError("The ranks have different unlabeled images. Give each machine the same copy.")
        if not saved or has_new_teacher:
            return
        if saved["images"] == self._fingerprint:
            self._use({name: PseudoLabels.from_dict(stored) for name, stored in saved["labels"].items()})
        elif saved["labels"]:
            log.warning("The images have changed since the last save, so they are pseudo-labeled again.")
            self._state = replace(self._state, number=-1, trust=1.0)

    def is_due(self, progress: float) -> bool:
        """Return whether a round begins before the next step, which is at `progress` (0 to 1) through the stage."""
        state = self._state
        number = _round_at(progress)
        has_teacher = state.has_fixed_teacher or (self._has_unlabeled and number >= BURN_IN_ROUNDS)
        if number <= state.number or not has_teacher or self._guard.has_tripped:
            return False
        # A round validates, which must not take most of a short run's time.
        images_trained = (self._train_state.step - state.step) * self._settings.batch_size
        num_validated = min(len(self._val_cache.split), MAX_VALIDATION_IMAGES)
        return state.number < 0 or images_trained >= num_validated

    def start_round(
        self,
        progress: float,
        planned_epochs: float,
        networks: tuple[EfficientDet, EfficientDet],
        writer: TensorBoardWriter | None,
        should_stop: Callable[[], bool],
    ) -> None:
        """Validate the student, choose the teacher, and replace the pseudo-labels of `student_set`.

        Args:
            progress: The fraction of the stage that is done.
            planned_epochs: The length of the stage.
            networks: The student and its EMA. If validation has fallen, both get the best earlier weights.
            writer: Rank 0's, for TensorBoard.
            should_stop: Returns whether a signal has reached this rank.

        Raises:
            StopRequested: It has reached one of the ranks. Nothing has changed, so a resumed run starts this round.
        """
        ema = networks[1]
        number = _round_at(progress)
        state = replace(self._state, number=number, step=self._train_state.step)
        guard = replace(self._guard)
        self._world.broadcast_tensors(running_stats(ema))
        with nullcontext() if self._settings.device == "cpu" else kernels.disabled():  # A GPU run needs no compiler.
            mirrors = self._settings.augmentation["flip"] > 0
            teacher = Teacher(ema, ema.spec.classes, mirrors, self._settings, self._world)
            score = student_score = teacher.score(self._val_cache, should_stop)
            if number >= BURN_IN_ROUNDS:
                guard.record(student_score.mean_ap(), ema)
            if self._fixed is not None:
                fixed_score = self._score_fixed(self._fixed, should_stop)
                state.fixed_score = fixed_score._asdict()
                state.has_fixed_teacher = self._is_better(fixed_score, student_score, self._fixed.known_classes, number)
                if state.has_fixed_teacher:
                    teacher, score = self._fixed, fixed_score
            labels = {}
            is_ready = state.has_fixed_teacher or number >= BURN_IN_ROUNDS
            if is_ready and not guard.has_tripped:
                labels = self._label_pools(teacher, score, number, planned_epochs, should_stop)

        if UNLABELED in labels:
            rate = len(labels[UNLABELED].images_with_objects) / len(labels[UNLABELED].images)
            state.trust = min(state.trust, rate / (_FULL_TRUST_FROM * score.detection_rate))
            if state.trust < self._state.trust:
                log.warning(
                    "Only %.0f%% of the unlabeled images have a pseudo-label, so many seem to be empty or unrelated. "
                    "They are now drawn %.0f%% as often, and those without a pseudo-label are learned as background.",
                    100 * rate,
                    100 * state.trust,
                )
        state.known_classes = teacher.known_classes.tolist()
        self._state, self._guard = state, guard
        self._fixed = self._fixed if state.has_fixed_teacher else None
        self._use(labels)
        if guard.has_tripped:
            self._recover(networks, student_score)
        if writer:
            log_pseudo_labels(writer, state.step, self._pools, labels, student_score.mean_ap())

    def state_dict(self) -> dict[str, Any]:
        """Return the state that last.pth stores."""
        return {
            "round": asdict(self._state),
            "guard": dict(vars(self._guard)),
            "images": self._fingerprint,
            "val": self._val_fingerprint,
            "labels": {name: labels.state_dict() for name, labels in self._labels.items()},
        }

    @property
    def _has_unlabeled(self) -> bool:
        return any(not pool.is_labeled for pool in self._pools)

    def _score_fixed(self, fixed: Teacher, should_stop: Callable[[], bool]) -> TeacherScore:
        if self._state.fixed_score is not None:
            return TeacherScore(**self._state.fixed_score)
        return fixed.score(CropCache(self._val_cache.split, fixed.spec), should_stop)

    def _is_better(self, fixed: TeacherScore, student: TeacherScore, known_classes: np.ndarray, number: int) -> bool:
        """Compare both in round `number`, on the classes that the fixed teacher knows, and say what is new."""
        is_first = self._state.fixed_score is None
        fixed_ap, student_ap = fixed.mean_ap(), student.mean_ap(known_classes)
        is_better = fixed_ap > student_ap and fixed.ap50 >= MIN_TEACHER_AP50
        scores = f"its validation mAP50-95 is {fixed_ap:.3f}, and the student's is {student_ap:.3f}"
        instead = "The student's EMA labels the images instead"
        if not self._has_unlabeled:
            instead = "Only the labels are used, and without --teacher the run would be shorter"
        if is_first and is_better:
            log.info("The teacher is used until the student is better: %s.", scores)
        elif is_first:
            log.warning("The teacher is no better than the student, or finds almost nothing: %s. %s.", scores, instead)
        elif not is_better:
            report = log.warning if number < NUM_ROUNDS / 2 else log.info
            report("The student has overtaken the teacher: %s. %s.", scores, instead)
        return is_better

    def _label_pools(
        self, teacher: Teacher, score: TeacherScore, number: int, planned_epochs: float, should_stop: Callable[[], bool]
    ) -> dict[str, PseudoLabels]:
        """Return the pseudo-labels of round `number`, by the name of their pool."""
        is_fixed = teacher is self._fixed
        pools = [pool for pool in self._pools if (is_fixed if pool.is_labeled else self._state.trust > 0)]
        if pools and (score.threshold is None or score.ap50 < MIN_TEACHER_AP50):
            log.info("No pseudo-labels in this round: at mAP50 %.3f, the model is too weak to teach.", score.ap50)
            return {}
        labels = {}
        for pool in pools:
            assert score.threshold is not None
            images = pool.choose_images(self._num_images(pool, planned_epochs, is_fixed), number)
            last = self._labels.get(pool.name)
            if is_fixed and last is not None and np.array_equal(last.images, images):
                labels[pool.name] = last
                continue
            crops = CropCache(pool.split, teacher.spec) if is_fixed else self._crops_for_ema(pool, teacher, len(images))
            detections = teacher.detect(crops, images, pseudo_labels.MIN_SCORE_FACTOR * score.threshold, should_stop)
            if pool.is_labeled:
                labels[pool.name] = pseudo_labels.label_labeled(images, detections, score.threshold, pool.split)
            else:
                frequencies = pseudo_labels.class_frequencies(self._train_set.split) * teacher.known_classes
                thresholds = pseudo_labels.choose_thresholds(detections, score.threshold, frequencies)
                labels[pool.name] = pseudo_labels.label_unlabeled(images, detections, thresholds)
                _log_round(labels[pool.name], score)
        return labels

    def _num_images(self, pool: Pool, planned_epochs: float, is_fixed: bool) -> int:
        """Enough for the student's round. A fixed teacher labels a pool only once, if the run uses it."""
        items = planned_epochs * (len(self.student_set) - len(self._train_set)) / NUM_ROUNDS / DRAWS_PER_IMAGE
        count = max(math.ceil(items * len(pool.split) / len(pool.dataset)), IMAGES_PER_ROUND[0])
        if is_fixed and len(pool.split) <= NUM_ROUNDS * count:
            count = len(pool.split)
        return min(count, len(pool.split), IMAGES_PER_ROUND[1])

    def _crops_for_ema(self, pool: Pool, teacher: Teacher, num_images: int) -> CropCache:
        if self._unlabeled_crops is None:
            self._unlabeled_crops = CropCache(pool.split, teacher.spec)
            if len(pool.split) < (NUM_ROUNDS - BURN_IN_ROUNDS) * num_images:  # Otherwise no image is labeled twice.
                self._unlabeled_crops.fill(self._settings.cache, self._settings.cache_dir)
        return self._unlabeled_crops

    def _use(self, labels: dict[str, PseudoLabels]) -> None:
        """Put `labels` into `student_set`. Each pool is drawn in proportion to its size."""
        self._labels = labels
        pools = [pool for pool in self._pools if pool.name in labels and len(labels[pool.name].images_with_objects)]
        total = sum(len(pool.dataset) for pool in pools)
        parts = []
        for pool in pools:
            own = labels[pool.name]
            trust = 1 if pool.is_labeled else self._state.trust
            # An image without a pseudo-label is usually a miss, but not in a pool that is mostly empty. Without such
            # images as background, the model would learn its few mistakes there, and then find objects in all of them.
            images = own.images if trust < 1 else own.images_with_objects
            dataset = pool.student_dataset(own, images, np.array(self._state.known_classes))
            parts.append(PseudoLabeledPart(dataset, trust * len(pool.dataset) / total))
        self.student_set.parts = parts

    def _recover(self, networks: tuple[EfficientDet, EfficientDet], score: TeacherScore) -> None:
        assert self._guard.best_weights is not None
        for network in networks:
            network.load_state_dict(self._guard.best_weights)
        self._guard.best_weights = None
        log.warning(
            "With pseudo-labels, validation mAP50-95 has fallen from %.3f to %.3f. The run goes back to the better "
            "weights, and continues with the labels alone. TensorBoard shows the pseudo-labels.",
            self._guard.best_ap,
            score.mean_ap(),
        )


def _round_at(progress: float) -> int:
    return min(int(progress * NUM_ROUNDS), NUM_ROUNDS - 1)


def _log_round(labels: PseudoLabels, score: TeacherScore) -> None:
    log.info(
        "%s",
        f"Pseudo-labels: {format_count(int((~labels.is_uncertain).sum()), 'box', 'boxes')} in "
        f"{len(labels.images_with_objects):,} of {format_count(len(labels.images), 'image')}, from a teacher with "
        f"mAP50-95 {score.mean_ap():.3f}",
    )
