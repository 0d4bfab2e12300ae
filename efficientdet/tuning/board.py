"""A trial's hyperparameters, for TensorBoard's HParams tab. They lie beside the run's own events."""

import time
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.plugins.hparams import summary_v2 as hparams
from tensorboard.summary.writer.record_writer import RecordWriter

from efficientdet.config.settings import Settings, parse_settings
from efficientdet.files import make_folder, replacing
from efficientdet.training.run_folder import events_folder
from efficientdet.tuning.ledger import Ledger, Trial
from efficientdet.tuning.space import is_number, shown

_FILE = "events.out.tfevents.0.hparams"  # TensorBoard reads a run's files in order, and follows only the last


def write_hyperparameters(ledger: Ledger, trial: Trial, settings: dict[str, Any]) -> None:
    """`settings` are the trial's own."""
    values = {key: value if is_number(value) else shown(value) for key, value in trial.values.items()}
    metrics = [hparams.Metric(tag) for tag in ("val/AP", "val/AP50", "val/loss")]
    summaries = (
        hparams.hparams_config_pb([hparams.HParam(key) for key in ledger.block], metrics),
        hparams.hparams_pb(values, trial_id=trial.name),
    )
    folder = events_folder(Path(settings["output"]), Settings(**parse_settings(settings)), trial.name)
    with replacing(make_folder(folder) / _FILE) as file:
        for summary in summaries:
            RecordWriter(file).write(Event(wall_time=time.time(), summary=summary).SerializeToString())
