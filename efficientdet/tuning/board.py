"""A trial's hyperparameters, for TensorBoard's HParams tab. They lie beside the run's own events."""

import time
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams import api_pb2, metadata, plugin_data_pb2
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from efficientdet.config.settings import Settings, parse_settings
from efficientdet.console import printable
from efficientdet.files import make_folder, replacing
from efficientdet.training.run_folder import events_folder
from efficientdet.tuning.ledger import Ledger, Trial
from efficientdet.tuning.space import is_number, shown

_FILE = "events.out.tfevents.0.hparams"  # TensorBoard reads a run's files in order, and follows only the last


def write_hyperparameters(ledger: Ledger, trial: Trial, settings: dict[str, Any]) -> None:
    """`settings` are the trial's own."""
    values = {key: value if is_number(value) else shown(value) for key, value in trial.values.items()}
    # TensorBoard averages the runs that have one id, and every search has a trial-001.
    trial_id = f"{printable(ledger.folder.resolve().name)}/{trial.name}"
    summaries = (_columns(values), hparams_pb(values, trial_id))
    folder = events_folder(Path(settings["output"]), Settings(**parse_settings(settings)), trial.name)
    with ledger.writing(), replacing(make_folder(folder) / _FILE) as file:
        for summary in summaries:
            RecordWriter(file).write(Event(wall_time=time.time(), summary=summary).SerializeToString())


def _columns(values: dict[str, Any]) -> Summary:
    """Filters and numeric axes need types. `hparams_config_pb` gives them only with domains, which hide trials."""
    types = {key: "DATA_TYPE_FLOAT64" if is_number(value) else "DATA_TYPE_STRING" for key, value in values.items()}
    experiment = api_pb2.Experiment(
        hparam_infos=[{"name": key, "type": kind} for key, kind in types.items()],
        metric_infos=[{"name": {"tag": tag}} for tag in ("val/AP", "val/AP50", "val/loss")],
    )
    content = metadata.create_summary_metadata(plugin_data_pb2.HParamsPluginData(experiment=experiment))
    return Summary(value=[{"tag": metadata.EXPERIMENT_TAG, "metadata": content, "tensor": metadata.NULL_TENSOR}])
