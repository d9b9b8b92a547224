"""Fork safety. Once Polars or `deltalake` has started its threads, it deadlocks or panics in a forked child."""

_is_fork_unsafe = False


def mark_fork_unsafe() -> None:
    global _is_fork_unsafe
    _is_fork_unsafe = True


def is_safe_to_fork() -> bool:
    return not _is_fork_unsafe
