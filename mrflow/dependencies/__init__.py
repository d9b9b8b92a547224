"""Runtime tracking of what user code reads, and later validation of the recorded dependencies."""
