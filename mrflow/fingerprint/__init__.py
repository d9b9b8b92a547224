"""Fingerprinting and serialization of user functions, and of the state that workers need to run them."""
