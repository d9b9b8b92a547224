"""Storage formats on any fsspec filesystem: atomic writes, checksummed blocks and commit records."""

from mrflow.stack_roles import StackRole

STACK_ROLE = StackRole.STORAGE
