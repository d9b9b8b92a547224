"""Logging configuration and log filtering for `mrflow run`."""

from __future__ import annotations

import atexit
import logging
import os
import re
from argparse import Namespace
from typing import Any

import luigi

from mrflow.cli.formatting import print_error
from mrflow.errors import MrflowError
from mrflow.fingerprint.packages import is_user_file
from mrflow.stack_roles import PACKAGE_DIRECTORY
from mrflow.tasks.monkeypatches import disable_luigi_logging_setup

_LUIGI_DIRECTORY = os.path.dirname(luigi.__file__) + os.sep
# Luigi logs a failed `complete()` only as a formatted traceback.
_MRFLOW_ERROR_PATTERN = re.compile(rf"^{re.escape(MrflowError.__module__)}\.\w+: (.*)", re.MULTILINE | re.DOTALL)
_FRAMEWORK_FRAME_PATTERN = re.compile(
    rf'^  File "({re.escape(_LUIGI_DIRECTORY)}|{re.escape(PACKAGE_DIRECTORY)}).*\n(    .*\n)*', re.MULTILINE
)
_ALLOWED_LUIGI_PREFIXES = "Will not run", "Failed connecting"


class _StderrHandler(logging.Handler):
    """A handler that resolves `sys.stderr` for each record, because an active progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        print_error(self.format(record))


def configure_logging(options: Namespace, core_config: Any) -> None:
    """Log records from user code at INFO and above, and from other code at WARNING and above.

    With --log-level in `options`, or a logging configuration, use Luigi's default output instead.
    """
    if options.luigi.core_log_level:
        os.environ.setdefault("MRFLOW_DASK_LOG_LEVEL", core_config.log_level)
    elif not core_config.logging_conf_file and "logging" not in luigi.configuration.get_config().sections():
        disable_luigi_logging_setup()
        root_logger = logging.getLogger()
        if not root_logger.handlers:
            stderr_handler = _StderrHandler()
            stderr_handler.setFormatter(logging.Formatter("%(levelname)s: %(message)s"))
            root_logger.addHandler(stderr_handler)
            atexit.register(root_logger.removeHandler, stderr_handler)
            root_logger.setLevel(logging.INFO)
        for handler in root_logger.handlers:
            handler.addFilter(_should_emit_record)
            # A finalizer can log after the globals of this module have been cleared.
            atexit.register(handler.removeFilter, _should_emit_record)
        logging.getLogger("distributed").setLevel(logging.CRITICAL)


def _should_emit_record(record: logging.LogRecord) -> bool:
    if record.pathname.startswith(_LUIGI_DIRECTORY):
        if error_match := _MRFLOW_ERROR_PATTERN.search(str(record.msg)):
            record.msg = error_match[1]  # The error message is sufficient, so strip Luigi's traceback.
            return record.levelno == logging.WARNING
        record.msg = _FRAMEWORK_FRAME_PATTERN.sub("", str(record.msg))
        return record.levelno >= logging.WARNING and str(record.msg).startswith(_ALLOWED_LUIGI_PREFIXES)
    return record.levelno >= logging.WARNING or is_user_file(record.pathname)
