"""Per-partition seeding of random number generators.

A generator is either copied into every partition with its state, or persists in a worker across partitions. Each
attempt therefore reseeds it from the fingerprints of the step and the partition. The step's fingerprint includes the
generator's original seed.
"""

from __future__ import annotations

import random
import sys
from collections.abc import Callable
from contextlib import ExitStack
from itertools import count
from typing import Any

from mrflow.fingerprint.hasher import FingerprintHasher
from mrflow.storage.metadata_files import compute_digest


class PartitionSeeder:
    """A seeder for one partition's generators. `exit_stack` restores their states when the attempt ends."""

    def __init__(self, partition_id: str, exit_stack: ExitStack) -> None:
        self._partition_id, self._exit_stack = partition_id, exit_stack
        self._generator_counter = count()

    def seed_reachable_generators(self, value: object) -> None:
        """Seed every generator that is reachable from `value`, which may be a function."""
        walker = FingerprintHasher()
        walker.hash_reachable(value)
        for generator in walker.random_generators:
            self._seed_generator(generator, "")

    def seed_global_generators(self, user_seed: str) -> None:
        """Seed the global generators of `random` and `numpy.random` from `user_seed`, which the user's module set."""
        self._seed_generator(random.random.__self__, user_seed)  # type: ignore[attr-defined]
        if module := sys.modules.get("numpy.random"):
            self._seed_generator(module.rand.__self__, user_seed)

    def _seed_generator(self, generator: Any, user_seed: str) -> None:
        seed = int(compute_digest(self._partition_id, user_seed, next(self._generator_counter)), 16)
        self._exit_stack.callback(_make_restore_callback(generator))
        if isinstance(generator, random.Random):
            generator.seed(seed)
        elif hasattr(generator, "set_state"):  # A RandomState.
            class_name = generator.get_state(legacy=False)["bit_generator"]
            bit_generator_class = getattr(sys.modules["numpy.random"], class_name)
            generator.set_state(type(generator)(bit_generator_class(seed)).get_state(legacy=False))
        else:  # The BitGenerator inside a Generator.
            generator.state = type(generator)(seed).state


def _make_restore_callback(generator: Any) -> Callable[[], None]:
    if isinstance(generator, random.Random):
        state = generator.getstate()
        return lambda: generator.setstate(state)
    if hasattr(generator, "set_state"):
        numpy_state = generator.get_state(legacy=False)
        return lambda: generator.set_state(numpy_state)
    bit_state = generator.state
    return lambda: setattr(generator, "state", bit_state)
