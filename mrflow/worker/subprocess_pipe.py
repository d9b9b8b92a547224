"""Piping of a byte stream through a subprocess. One selector loop serves all three pipes to avoid deadlock."""

from __future__ import annotations

import errno
import os
import re
import selectors
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, cast

from mrflow.counters import incr_counter
from mrflow.errors import UsageError
from mrflow.plan.pipe_command import Command, Script
from mrflow.worker.failures import CommandError
from mrflow.worker.operator import Operator

_READ_BYTES = 1 << 16
_PIPE_BYTES = 1 << 20
_STDERR_TAIL_BYTES = 2000
_POLL_SECONDS = 0.2
_READ_COALESCING_SECONDS = 0.001
_COUNTER_PATTERN = re.compile(r"reporter:counter:([^,]*),(.*), *(-?\d+)\s*")
# The watchdog leads the command's process group, and kills the group when its stdin closes, even if this process
# is killed.
_WATCHDOG_COMMAND = "/bin/sh", "-c", "read -r _; kill -s KILL 0"


def pipe_through_command(operator: Operator[Any], command: Command, chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Pipe `chunks` through `command` and yield its stdout in blocks of complete lines.

    The command may stop reading before `chunks` is exhausted.
    """
    with ExitStack() as stack:
        operator.attempt.register_cleanup(stack.close)  # The consumer may abandon this generator.
        process = _start_process(operator, command, stack)
        stderr_handler = _StderrHandler()
        yield from _iter_line_blocks(
            _communicate_with_process(process, iter(chunks), stderr_handler), operator, command
        )
        exit_code = process.wait()
        stderr_handler.flush()
    if exit_code and command.checks_exit_code:
        exit_reason = (
            f"was terminated by signal {-exit_code} ({signal.strsignal(-exit_code)})"
            if exit_code < 0
            else f"exited with status {exit_code}"
        )
        stderr_tail = stderr_handler.tail.decode(errors="replace").rstrip()
        details = f" Its standard error ends:\n{stderr_tail}" if stderr_handler.tail else ""
        raise CommandError(f"{operator.operation.call}: the command `{command}` {exit_reason}.{details}")


def _start_process(operator: Operator[Any], command: Command, stack: ExitStack) -> subprocess.Popen[bytes]:
    arguments, directory = list(command.arguments), None
    if not all(map(_is_script_current, command.scripts)):
        directory, arguments = stack.enter_context(_extract_scripts(command))
    if directory is None:
        operator.attempt.dependency_tracker.record_command(command.arguments)
    watchdog = stack.enter_context(subprocess.Popen(_WATCHDOG_COMMAND, stdin=subprocess.PIPE, process_group=0))
    pipes: dict[str, Any] = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    try:
        process = subprocess.Popen(
            arguments,
            cwd=directory,
            env=os.environ | command.variables,
            bufsize=0,
            process_group=watchdog.pid,
            pipesize=_PIPE_BYTES,
            **pipes,
        )
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.EACCES, errno.ENOEXEC):
            raise
        raise UsageError(
            f"{operator.operation.call}: cannot start `{command}`: {error.strerror}. The executable must be on "
            "every worker's PATH. For a script in the working directory, prefix its name with ./, make it executable, "
            "and start it with a #! line that ends in LF, not CRLF."
        ) from None
    stack.enter_context(process)
    stack.callback(os.killpg, watchdog.pid, signal.SIGKILL)
    return process


def _is_script_current(script: Script) -> bool:
    with suppress(OSError):
        return Path(script.path).read_bytes() == script.content
    return False


@contextmanager
def _extract_scripts(command: Command) -> Iterator[tuple[str | None, list[str]]]:
    """Write the scripts of `command` to a temporary directory, and yield the working directory and arguments to use.

    If the scripts exist on this host but were modified, the working directory is None, so that the command still runs
    in the current directory with its data files.
    """
    keep_cwd = all(os.path.exists(script.path) for script in command.scripts)
    with tempfile.TemporaryDirectory(prefix="mrflow-") as directory:
        arguments = list(command.arguments)
        for index, script in enumerate(command.scripts):
            is_relocated = keep_cwd or os.path.isabs(script.path) or ".." in Path(script.path).parts
            path = Path(directory, str(index), Path(script.path).name) if is_relocated else Path(directory, script.path)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(script.content)
            path.chmod(0o700 if script.is_executable else 0o600)
            if is_relocated:
                arguments = [argument.replace(script.path, str(path)) for argument in arguments]
        yield None if keep_cwd else directory, arguments


def _communicate_with_process(
    process: subprocess.Popen[bytes], chunks: Iterator[bytes], stderr_handler: _StderrHandler
) -> Iterator[bytes]:
    stdin, stdout, stderr = (cast(IO[bytes], pipe) for pipe in (process.stdin, process.stdout, process.stderr))
    os.set_blocking(stdin.fileno(), False)
    pending_input, should_delay_read = memoryview(b""), False
    with selectors.DefaultSelector() as selector:
        selector.register(stdin, selectors.EVENT_WRITE)
        selector.register(stdout, selectors.EVENT_READ)
        selector.register(stderr, selectors.EVENT_READ)
        while selector.get_map():
            has_exited = process.poll() is not None
            if should_delay_read and not has_exited:
                # Let small writes accumulate, because waking up for each one costs more than the write.
                time.sleep(_READ_COALESCING_SECONDS)
                should_delay_read = False
            ready = selector.select(0 if has_exited else _POLL_SECONDS)
            if has_exited and not ready:  # The command's background processes keep the pipes open.
                return
            for key, _ in ready:
                if key.fileobj is stdin:
                    pending_input = pending_input or memoryview(next(filter(None, chunks), b""))
                    is_open = bool(pending_input)
                    try:
                        pending_input = pending_input[os.write(key.fd, pending_input) :]
                    except BrokenPipeError:
                        is_open = False
                    except BlockingIOError:
                        pass
                else:
                    is_open = bool(data := os.read(key.fd, _READ_BYTES))
                    if key.fileobj is stdout:
                        yield data
                        should_delay_read = len(ready) == 1 and 0 < len(data) < _READ_BYTES // 2
                    else:
                        stderr_handler.write(data)
                if not is_open:
                    selector.unregister(key.fileobj)
                    cast(IO[bytes], key.fileobj).close()


def _iter_line_blocks(chunks: Iterable[bytes], operator: Operator[Any], command: Command) -> Iterator[bytes]:
    buffer, max_line_bytes = bytearray(), operator.attempt.settings.max_record_size
    for chunk in chunks:
        buffer += chunk
        if len(buffer) >= _READ_BYTES // 2 and b"\n" in chunk:
            end = buffer.rindex(b"\n") + 1
            yield bytes(buffer[:end])
            del buffer[:end]
        elif len(buffer) > max_line_bytes + _READ_BYTES:
            raise UsageError(
                f"{operator.operation.call}: `{command}` wrote a line of over {max_line_bytes:,} bytes. "
                "Terminate each record with a line feed, or increase --mrflow-max-record-size."
            )
    if buffer:
        yield bytes(buffer).removesuffix(b"\n") + b"\n"


class _StderrHandler:
    """A parser of Hadoop Streaming `reporter:` lines that forwards all other lines to stderr and retains their tail."""

    def __init__(self) -> None:
        self.tail = b""
        self._partial_line = b""

    def write(self, data: bytes) -> None:
        *lines, self._partial_line = (self._partial_line + data).split(b"\n")
        if len(self._partial_line) > _READ_BYTES:
            lines, self._partial_line = [*lines, self._partial_line], b""
        for line, repeat_count in Counter(line for line in lines if line.startswith(b"reporter:")).items():
            if match := _COUNTER_PATTERN.fullmatch(line.decode(errors="replace")):
                incr_counter(match[1].strip(), match[2].strip(), int(match[3]) * repeat_count)
        if log_output := b"".join(line + b"\n" for line in lines if not line.startswith(b"reporter:")):
            self.tail = (self.tail + log_output)[-_STDERR_TAIL_BYTES:]
            sys.stderr.write(log_output.decode(errors="replace"))

    def flush(self) -> None:
        self.write(b"\n" if self._partial_line else b"")
