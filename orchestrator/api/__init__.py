"""The HTTP routes. Each API is a translation to and from `orchestrator.answer`."""
