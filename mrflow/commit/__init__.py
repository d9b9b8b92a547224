"""The state that the driver commits and deletes: step summaries, the journal and outputs."""
