"""Worker-side execution of an attempt, from a partition spec to its commit record."""

from mrflow.stack_roles import StackRole

STACK_ROLE = StackRole.USER_CODE_CALLER
