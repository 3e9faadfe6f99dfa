"""`baton serve`. The `launcher` starts a `supervisor`, which keeps a `crew` of workers and the `fronts` running."""
