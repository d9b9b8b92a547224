"""Forwarding of user code's stdout, stderr and log records from workers to the driver."""

from __future__ import annotations

import io
import logging
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

from distributed import Client, get_worker
from distributed.utils import sync

from mrflow.errors import escape_control_characters
from mrflow.storage.metadata_files import escape_surrogates

_FLUSH_INTERVAL_SECONDS = 0.1
_EVENT_BYTES = 1 << 15  # The scheduler retains the last 1,000 events of a topic.
_LINE_OVERHEAD_BYTES = 64
# Backpressure: after this many bytes, a worker waits for the driver's acknowledgment, which bounds output in transit.
_MAX_UNACKED_BYTES = 1 << 20
_ACK_TIMEOUT_SECONDS = 30


class _ForwardingHandler(logging.Handler):
    """A handler that sends the first line immediately and buffers lines that follow within the flush interval."""

    def __init__(self, topic: str) -> None:
        super().__init__()
        self.thread_id = threading.get_ident()
        self._topic, self._worker = topic, get_worker()
        self._buffered_lines: list[tuple[str, int, str, str]] = []
        self._last_flush_time = 0.0
        self._buffered_bytes = self._unacked_bytes = 0

    def emit(self, record: logging.LogRecord) -> None:
        if record.thread == self.thread_id:
            self.append_text(record.name, record.levelno, self.format(record), record.pathname)

    def append_text(self, name: str, level: int, text: str, file: str = "") -> None:
        """Buffer `text` for the logger `name`, or for the standard stream `name` if `level` is 0."""
        for start in range(0, len(text), _EVENT_BYTES) if not level else [0]:
            chunk = text if level else text[start : start + _EVENT_BYTES]
            self._buffered_lines.append((name, level, escape_surrogates(chunk), file))
            self._buffered_bytes += len(chunk) + _LINE_OVERHEAD_BYTES
            is_line_complete = level or text.endswith("\n")
            is_flush_due = is_line_complete and time.monotonic() - self._last_flush_time > _FLUSH_INTERVAL_SECONDS
            if is_flush_due or self._buffered_bytes >= _EVENT_BYTES:
                self.flush()

    def flush(self) -> None:
        lines, self._buffered_lines, self._last_flush_time = self._buffered_lines, [], time.monotonic()
        if not lines:
            return
        self._unacked_bytes, self._buffered_bytes = self._unacked_bytes + self._buffered_bytes, 0
        ack_event = f"{self._topic}-{uuid.uuid4().hex}" if self._unacked_bytes >= _MAX_UNACKED_BYTES else ""
        self._worker.log_event(self._topic, {"lines": lines, "confirm": ack_event})
        if ack_event:
            self._unacked_bytes, scheduler = 0, self._worker.scheduler
            sync(self._worker.loop, scheduler.event_wait, name=ack_event, timeout=_ACK_TIMEOUT_SECONDS)
            sync(self._worker.loop, scheduler.event_clear, name=ack_event)


class _ForwardingStream(io.TextIOBase):
    def __init__(self, handler: _ForwardingHandler, name: str) -> None:
        self._handler, self._name = handler, name
        self._original_stream: TextIO = getattr(sys, name)
        self.buffer = getattr(self._original_stream, "buffer", None)

    def write(self, text: str) -> int:
        if threading.get_ident() != self._handler.thread_id:
            return self._original_stream.write(text)
        self._handler.append_text(self._name, 0, text)
        return len(text)

    def flush(self) -> None:
        self._handler.flush()

    def fileno(self) -> int:
        return self._original_stream.fileno()


@contextmanager
def forward_output(topic: str, log_level: int) -> Iterator[None]:
    handler, root_logger = _ForwardingHandler(topic), logging.getLogger()
    previous_level = root_logger.level
    root_logger.addHandler(handler)
    root_logger.setLevel(log_level)
    try:
        with (
            redirect_stdout(_ForwardingStream(handler, "stdout")),
            redirect_stderr(_ForwardingStream(handler, "stderr")),
        ):
            yield
    finally:
        root_logger.setLevel(previous_level)
        root_logger.removeHandler(handler)
        handler.flush()


async def emit_forwarded_output(message: dict[str, Any], client: Client) -> None:
    """Write a worker's `message` to the driver's streams and loggers, and acknowledge it if requested."""
    try:
        for name, level, text, file in message["lines"]:
            if level:
                logging.getLogger(name).handle(
                    logging.LogRecord(name, level, file, 0, escape_control_characters(text), None, None)
                )
            else:
                getattr(sys, name).write("\r".join(map(escape_control_characters, text.split("\r"))))
        sys.stdout.flush()
    finally:
        if message["confirm"] and client.scheduler:
            await client.scheduler.event_set(name=message["confirm"])
