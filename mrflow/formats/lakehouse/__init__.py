"""Delta Lake and Iceberg tables. Their libraries list and commit the files, and mrflow reads and writes them."""
