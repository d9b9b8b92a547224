"""A loopback HTTP service that records its calls and can answer with 429."""

import asyncio
import random
import threading
import time
from collections import Counter
from contextlib import contextmanager

from aiohttp import web


class MockService:
    """`GET /NAME` returns NAME in upper case, or the status that a name such as `status-404` asks for."""

    def __init__(self, latency_seconds=0.0, rejection_rate=0.0, retry_after="0", seed=0):
        self.latency_seconds, self.rejection_rate, self.retry_after = latency_seconds, rejection_rate, retry_after
        self.url, self.requests, self.answer_counts = "", [], Counter()
        self.max_concurrency = self._concurrency = 0
        self._rng = random.Random(seed)

    async def handle_request(self, request):
        name = request.match_info["name"]
        self.requests.append((time.monotonic(), name))
        self._concurrency += 1
        self.max_concurrency = max(self.max_concurrency, self._concurrency)
        await asyncio.sleep(self.latency_seconds)
        self._concurrency -= 1
        if name.startswith("status-") or self._rng.random() < self.rejection_rate:
            status = int(name[7:]) if name.startswith("status-") else 429
            return web.Response(status=status, headers={"Retry-After": self.retry_after})
        self.answer_counts[name] += 1
        return web.Response(text=name.upper())

    def count_max_requests(self, period_seconds):
        """Return the largest number of requests in any period."""
        times, start, max_count = [request_time for request_time, _ in self.requests], 0, 0
        for stop, request_time in enumerate(times):
            while times[start] <= request_time - period_seconds:
                start += 1
            max_count = max(max_count, stop - start + 1)
        return max_count


@contextmanager
def run_mock_service(**options):
    service, loop, application = MockService(**options), asyncio.new_event_loop(), web.Application()
    application.router.add_get("/{name}", service.handle_request)
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=0.1)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start())
    service.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield service
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
