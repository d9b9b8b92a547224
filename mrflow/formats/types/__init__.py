"""Column types. Every format that has a schema represents it as an Arrow schema."""
