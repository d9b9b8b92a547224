"""The mrflow logger. It is a child of Luigi's logger, so its records go to Luigi's handlers."""

import logging

logger = logging.getLogger("luigi-interface.mrflow")
