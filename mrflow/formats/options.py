"""The options that a target gives its writer."""

from dataclasses import dataclass


@dataclass(frozen=True)
class WriteOptions:
    """A target's options for writing its part files."""

    format: str
    compression: str | None = None
    partition_by: tuple[str, ...] = ()
    schema: str = ""  # A serialized Arrow schema. Unless declared, it has only the types propagated from the sources.
    is_schema_declared: bool = False
    part_size: int | None = None
