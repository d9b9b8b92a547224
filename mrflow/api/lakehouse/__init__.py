"""The readers and targets of Delta Lake and Iceberg tables."""
