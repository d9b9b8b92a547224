"""The Luigi integration: settings, targets, step tasks, and the execution of a job's flow."""
