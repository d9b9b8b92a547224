"""Runnable example pipelines that use only mrflow's public API."""
