"""The local cluster, which mrflow starts and supervises when no scheduler is configured."""
