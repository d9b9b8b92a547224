"""The user-facing API: jobs, datasets, tables and their readers."""
