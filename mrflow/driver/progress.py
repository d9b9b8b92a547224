"""The progress of a step, as passed to progress listeners."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from mrflow.durations import format_duration
from mrflow.errors import format_count
from mrflow.plan.steps import Step
from mrflow.storage.metadata_files import Document

_MAX_DISPLAYED_ATTEMPTS = 3


class RunningAttempt(Document):
    """An attempt in progress. The field names are public, as keys of `mrflow status --json`."""

    partition: int
    started: float
    worker: str
    input: str
    stack: str = ""

    def format_age(self) -> str:
        return f"partition {self.partition} for {format_duration(time.time() - self.started)}"

    def __str__(self) -> str:
        return f"{self.format_age()} ({self.input})"


@dataclass
class StepProgress:
    """The current state of a step. An extra pass before or after the step's main phase has a separate instance."""

    job_name: str
    step: Step
    reason: str
    extra_pass: str = ""  # The description of the extra pass, if this is one.
    partition_count: int = 0
    reused_count: int = 0
    computed_count: int = 0
    failed_attempt_count: int = 0
    record_count: int = 0
    is_finished: bool = False
    start_time: float = field(default_factory=time.monotonic)
    running_attempts: list[RunningAttempt] = field(default_factory=list)  # Oldest first, as of the last heartbeat.

    @property
    def name(self) -> str:
        return f"{self.step.name} ({self.extra_pass})" if self.extra_pass else self.step.name

    @property
    def committed_count(self) -> int:
        return self.reused_count + self.computed_count

    def __str__(self) -> str:
        failure_text = (
            f", {format_count(self.failed_attempt_count, 'failed attempt')}" if self.failed_attempt_count else ""
        )
        oldest_attempts = ", ".join(map(str, self.running_attempts[:_MAX_DISPLAYED_ATTEMPTS]))
        running_text = f"; running longest: {oldest_attempts}" if oldest_attempts else ""
        counts = f"{self.committed_count} of {self.partition_count} partitions, {self.reused_count} reused"
        return counts + failure_text + running_text


ProgressListener = Callable[[StepProgress], None]
