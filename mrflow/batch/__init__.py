"""In-memory records: batches, key hashing and ordering, size estimation and serialization."""
