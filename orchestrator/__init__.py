"""The HTTP front: turns requests into records, sees them through the workers, and turns tokens into text."""
