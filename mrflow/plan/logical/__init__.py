"""The logical plan of a table: its nodes, how Polars methods build them, and the optimizer."""
