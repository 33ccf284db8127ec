"""Setting up a process that is one rank and does nothing else."""

import gc
import logging
from collections.abc import Iterator
from contextlib import contextmanager

from tailrace_workers.protocol.config import EngineConfig, InterruptedStartupError, StartupError
from tailrace_workers.protocol.start_progress import StartProgress
from tailrace_workers.startup import kernels

logger = logging.getLogger(__name__)

_OBJECTS_BETWEEN_COLLECTIONS = 200_000


def prepare(config: EngineConfig, rank: int) -> None:
    """Does ahead what it can of a later start, without weights, cache or GPU. It never raises."""
    try:
        kernels.load_kernels_ahead(config, rank)
    except Exception:  # If the cause lasts, the start will report it.
        logger.debug("Rank %d could not prepare.", rank, exc_info=True)
    keep_collector_out_of_steps()


@contextmanager
def starting(who: str, progress: StartProgress, log_level: int) -> Iterator[None]:
    """Wraps a rank's start: logs its times, and turns any error into a StartupError."""
    try:
        yield
    except StartupError:
        raise
    except Exception as error:
        logger.exception("%s could not start.", who.capitalize())
        # Such as a collective that broke when another rank died.
        raise InterruptedStartupError(f"{who} could not start: {error!r}") from error
    progress.begin("collecting garbage")
    keep_collector_out_of_steps()
    logger.log(log_level, "%s started in %s.", who.capitalize(), progress.describe_times())


def keep_collector_out_of_steps() -> None:
    """Steps make no reference cycles, so collecting would only pause the streams.

    The threshold counts objects made less objects freed. No number of steps reaches it, but
    garbage from elsewhere does, so that stays bounded.
    """
    gc.collect()
    gc.freeze()  # A full collection over torch's objects would take a tenth of a second.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
