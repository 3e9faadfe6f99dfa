"""Model definitions, each written once over `worker_engine.ops`."""
