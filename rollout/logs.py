"""Sets up logging to stderr: readable text on a terminal, and JSON otherwise."""

import logging
import sys
import warnings

import structlog
from structlog.typing import EventDict, Processor, WrappedLogger

from rollout.model.text import printable


def _as_plain_text(_logger: WrappedLogger, _method: str, entry: EventDict) -> EventDict:
    return {key: printable(v) if isinstance(v, str) else v for key, v in entry.items()}


def configure(level: str = "info") -> None:
    """Send our logs and those of the libraries through one formatter."""
    shared: list[Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.stdlib.add_log_level,
        structlog.processors.TimeStamper(fmt="iso", utc=True),
    ]
    render: list[Processor]
    if sys.stderr.isatty():
        # The default traceback shows local variables, and those may hold a password.
        console = structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback)
        render = [_as_plain_text, console]
    else:
        render = [structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]
    formatter = structlog.stdlib.ProcessorFormatter
    structlog.configure(
        processors=[*shared, formatter.wrap_for_formatter],
        logger_factory=structlog.stdlib.LoggerFactory(),
        wrapper_class=structlog.make_filtering_bound_logger(level),
    )
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(
        formatter(foreign_pre_chain=shared, processors=[formatter.remove_processors_meta, *render])
    )
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    # asyncssh warns about its own imports, which a user can't fix.
    warnings.filterwarnings("ignore", module=r"asyncssh\.")
    for ours in ("rollout", "workflows"):
        logging.getLogger(ours).setLevel(level.upper())
