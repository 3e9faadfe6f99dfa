"""Copies byte ranges between workers' pools. Knows nothing of models or blocks."""
