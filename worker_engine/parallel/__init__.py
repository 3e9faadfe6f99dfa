"""Tensor parallelism: a worker as a group of ranks, each a process with a slice of every layer."""
