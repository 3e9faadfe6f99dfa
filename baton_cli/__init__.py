"""The `baton` commands, and hosting on Ray."""
