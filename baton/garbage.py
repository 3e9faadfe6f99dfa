"""The cycle collector's settings for a process that serves."""

import gc

NEW_OBJECTS_PER_COLLECTION = 10_000


def settle() -> None:
    """Call it once started. A collection then skips all that was imported, and most requests are over before one."""
    gc.freeze()
    gc.set_threshold(NEW_OBJECTS_PER_COLLECTION)
