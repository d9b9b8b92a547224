"""Execution of calls within a concurrency limit and a rate limit, with retries."""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import cache, partial
from queue import SimpleQueue
from typing import Any, Literal, NamedTuple

import tenacity
from aiolimiter import AsyncLimiter

from mrflow.batch.pickling import take_snapshot
from mrflow.errors import is_transient_error
from mrflow.plan.physical import CallLimits

# Calls start at this fraction of the rate limit, so that a burst or network jitter cannot exceed it at the server.
_RATE_FRACTION, _BURST_FRACTION = 0.95, 0.02
_compute_backoff = tenacity.wait_exponential(0.1, 60, exp_base=3) + tenacity.wait_random(0, 0.1)


class Outcome(NamedTuple):
    value: Any = None
    error: BaseException | None = None


@cache
def _get_event_loop(pid: int) -> asyncio.AbstractEventLoop:
    """Return the event loop of the process `pid`. There is only one, because a cached async client is bound to it."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="mrflow calls", daemon=True).start()
    return loop


def get_retry_after(error: BaseException | None) -> float:
    """Return the seconds that the `Retry-After` header of the HTTP `error` asks for, or 0."""
    if error is None:
        return 0
    headers = getattr(error, "headers", None) or getattr(getattr(error, "response", None), "headers", None) or {}
    text = str(headers.get("Retry-After", "")).strip() if hasattr(headers, "get") else ""
    if text.replace(".", "", 1).isdecimal():
        return float(text)
    with suppress(ValueError):
        return parsedate_to_datetime(text).timestamp() - time.time()
    return get_retry_after(error.__cause__)


def _compute_delay(state: tenacity.RetryCallState) -> float:
    assert state.outcome
    return max(_compute_backoff(state), get_retry_after(state.outcome.result().error))


class _DaemonThreadPool:
    """Unlike a `ThreadPoolExecutor`, it lets the process exit while a call hangs."""

    def __init__(self, max_thread_count: int) -> None:
        self._max_thread_count, self._thread_count = max_thread_count, 0
        self._queue: SimpleQueue[tuple[asyncio.Future[Outcome], Callable[[], Outcome]] | None] = SimpleQueue()

    def submit_call(self, function: Callable[[], Outcome]) -> asyncio.Future[Outcome]:
        self._queue.put((future := asyncio.Future[Outcome](), function))
        if self._thread_count < self._max_thread_count:
            self._thread_count += 1
            threading.Thread(target=self._run_calls, name="mrflow call", daemon=True).start()
        return future

    def _run_calls(self) -> None:
        for future, function in iter(self._queue.get, None):
            future.get_loop().call_soon_threadsafe(future.set_result, function())

    def close(self) -> None:
        for _ in range(self._thread_count):
            self._queue.put(None)


class CallExecutor:
    """An executor of calls on the event loop's thread. A back-off does not hold a slot.

    Records and outcomes cross threads in groups, because each wake-up takes the GIL from the calls.
    """

    def __init__(
        self,
        function: Callable[[Any], Any],
        limits: CallLimits,
        slots: asyncio.Semaphore,
        encode: Callable[[Any], bytes],
    ) -> None:
        self._function, self._limits, self._encode = function, limits, encode
        self._is_coroutine_function = inspect.iscoroutinefunction(function)
        self._submitted: deque[tuple[bytes, Any]] = deque()
        self._completed: deque[tuple[bytes, Outcome]] = deque()
        self._completion_event = threading.Event()
        self.call_count = self.retry_count = 0
        self._loop, self._slots = _get_event_loop(os.getpid()), slots
        self._threads = _DaemonThreadPool(limits.concurrency)
        self._tasks: dict[asyncio.Task[Any], Literal["waiting", "in thread", "in coroutine"]] = {}
        self._is_stopping = False
        self._rate_limiter: AsyncLimiter | None = None
        if limits.calls_per_period:
            burst = max(1, int(_BURST_FRACTION * limits.calls_per_period))
            rate = _RATE_FRACTION * limits.calls_per_period / limits.period_seconds
            self._rate_limiter = AsyncLimiter(burst, burst / rate)
            # The previous partition may just have used the burst.
            asyncio.run_coroutine_threadsafe(self._rate_limiter.acquire(burst), self._loop).result()

    def submit_call(self, key: bytes, record: Any) -> None:
        self._submitted.append((key, record))
        if len(self._submitted) == 1:
            self._loop.call_soon_threadsafe(self._start_tasks)

    def take_outcomes(self, timeout_seconds: float) -> list[tuple[bytes, Outcome]]:
        """Return `(key, outcome)` for the finished calls, after waiting for `concurrency` of them or for the last."""
        self._completion_event.wait(timeout_seconds)
        self._completion_event.clear()
        return [self._completed.popleft() for _ in range(len(self._completed))]

    def _start_tasks(self) -> None:
        while self._submitted:
            task = self._loop.create_task(self._call_with_retries(*self._submitted.popleft()))
            self._tasks[task] = "waiting"
            task.add_done_callback(self._finish_task)

    def _finish_task(self, task: asyncio.Task[Any]) -> None:
        del self._tasks[task]
        if len(self._completed) >= self._limits.concurrency or len(self._tasks) < self._limits.concurrency:
            self._completion_event.set()

    async def _call_with_retries(self, key: bytes, record: Any) -> None:
        try:
            outcome = await self._call_once(record)
            if self._should_retry(outcome):  # tenacity is slow, and creates reference cycles.
                outcome = await self._retry_call(record, outcome)
            outcome = Outcome(self._encode(outcome.value)) if outcome.error is None else outcome
        except Exception as error:
            outcome = Outcome(error=error)
        self._completed.append((key, outcome))

    def _should_retry(self, outcome: Outcome) -> bool:
        return outcome.error is not None and is_transient_error(outcome.error) and not self._is_stopping

    async def _retry_call(self, record: Any, outcome: Outcome) -> Outcome:
        """Return the final outcome for `record`, whose first call had `outcome`."""
        async for attempt in tenacity.AsyncRetrying(
            retry=tenacity.retry_if_result(self._should_retry),
            stop=tenacity.stop_after_attempt(self._limits.retries + 1),
            wait=_compute_delay,
            retry_error_callback=lambda state: None,
        ):
            if attempt.retry_state.attempt_number > 1:
                self.retry_count += 1
                outcome = await self._call_once(record)
            attempt.retry_state.set_result(outcome)
        return outcome

    async def _call_once(self, record: Any) -> Outcome:
        task = asyncio.current_task()
        assert task
        async with self._slots:
            if self._rate_limiter:
                await self._rate_limiter.acquire()
            self.call_count += 1
            try:
                record = take_snapshot(record)  # The function may mutate it, and a retry needs the original.
                if self._is_coroutine_function:
                    outcome = self._call_function(record)
                else:
                    self._tasks[task] = "in thread"
                    call = partial(contextvars.copy_context().run, self._call_function, record)
                    outcome = await self._threads.submit_call(call)
                self._tasks[task] = "in coroutine"
                return Outcome(await outcome.value) if inspect.isawaitable(outcome.value) else outcome
            except BaseException as error:  # `SystemExit` would end the event loop.
                return Outcome(error=error)
            finally:
                self._tasks[task] = "waiting"

    def _call_function(self, record: Any) -> Outcome:
        try:
            return Outcome(self._function(record))
        except BaseException as error:  # A future cannot hold a `StopIteration`.
            return Outcome(error=error)

    def cancel_calls(self, include_started: bool) -> Future[None]:
        """Cancel the calls that have not started, and return a future that is done when the others have ended.

        `include_started` also cancels coroutines. A call in a thread cannot be cancelled.
        """

        async def cancel_tasks() -> None:
            self._is_stopping = True
            for task, state in list(self._tasks.items()):
                if state == "waiting" or (include_started and state == "in coroutine"):
                    task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

        return asyncio.run_coroutine_threadsafe(cancel_tasks(), self._loop)

    def close(self) -> None:
        self.cancel_calls(include_started=True).add_done_callback(lambda _: self._threads.close())
