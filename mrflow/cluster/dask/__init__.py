"""The Dask backend: the only package that calls Dask."""
