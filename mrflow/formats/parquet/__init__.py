"""The Parquet format, implemented with pyarrow."""
