"""Paths, atomic writes and retries on top of fsspec."""

from mrflow.stack_roles import StackRole

STACK_ROLE = StackRole.STORAGE
