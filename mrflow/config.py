"""The parsed settings, shared by all layers."""

from dataclasses import dataclass

from mrflow.filesystem.path import Location


@dataclass(frozen=True)
class Settings:
    work_dir: Location
    scheduler: str | None
    workers: int | None
    memory: int
    split_size: int | None
    spill_records: int | None
    min_spills_for_combine: int
    merge_factor: int
    retries: int
    max_bad_records: int
    max_record_size: int
    keep_artifacts: bool
    retention: float | None
    keep_finished: bool
    overwrite: bool
    untracked: tuple[str, ...]
    timeout: float | None
    speculate: bool
    wait_for_workers: float
    durable: bool = True  # False skips fsync, for runs that are never resumed.

    @property
    def batch_bytes(self) -> int:
        return min(1 << 20, self.memory // 8)
