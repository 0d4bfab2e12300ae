"""A search, from the order to the report."""

import math
import time
from contextlib import ExitStack
from typing import Any

from efficientdet.config.settings import Settings, parse_settings
from efficientdet.console import command, log
from efficientdet.errors import InputError, Interrupted, TrainingError
from efficientdet.training.plan import Order
from efficientdet.tuning import report
from efficientdet.tuning.cluster import joined_cluster, private_ray
from efficientdet.tuning.ledger import Ledger
from efficientdet.tuning.opening import open_search
from efficientdet.tuning.options import Options
from efficientdet.tuning.resources import Share, require_consistent, share_of
from efficientdet.tuning.space import describe

SECONDS_FOR_NODES = 60  # in a batch job, workers may still be joining


def search(order: Order, options: Options) -> dict[str, Any]:
    """Returns the document of `--json`."""
    asked = Settings(**order.everything)
    require_consistent(options, asked)
    with ExitStack() as stack:
        ledger = open_search(order, options.trials, stack)
        again = ["tune", "--resume", ledger.folder, *options.flags()]
        try:
            if not ledger.is_finished:
                _carry_on(ledger, options, order.began + (asked.max_time or math.inf))
        except Interrupted as stop:
            ledger.save()
            report.conclude(ledger)
            raise Interrupted(stop.signal_number, f"To carry on: {command(*again)}") from None
        document = report.conclude(ledger)
    if not ledger.is_finished:
        log.info("--max_time is up. To carry on: %s", command(*again))
    elif ledger.best is None:
        raise TrainingError(f"Every trial failed. The first: {ledger.trials[0].error}")
    return document


def _carry_on(ledger: Ledger, options: Options, deadline: float) -> None:
    settings = Settings(**parse_settings(ledger.settings))
    require_consistent(options, settings)
    with joined_cluster(options.address) if options.address else private_ray():
        from efficientdet.tuning.driver import run_trials  # imports Ray, so only now

        share = _share(options, settings)
        ledger.save()  # only now, so that a command with a wrong --address can be mended and run again
        log.info(
            "Search: %d trials of up to %d epochs, with %s, in %s\n%s",
            ledger.planned, settings.num_epochs, share, ledger.folder, describe(ledger.space),
        )  # fmt: skip
        # A cluster may grow. On one machine, a limit lets each proposal wait for the latest results.
        run_trials(ledger, share, options.max_concurrent if options.address else share.at_once, deadline)


def _share(options: Options, settings: Settings) -> Share:
    import ray

    patience = time.monotonic() + (SECONDS_FOR_NODES if options.address else 0)
    while True:
        try:
            return share_of([node["Resources"] for node in ray.nodes() if node["Alive"]], options, settings)
        except InputError:
            if time.monotonic() >= patience:
                raise
        time.sleep(1)
