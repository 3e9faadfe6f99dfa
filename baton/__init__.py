"""What Baton's processes share: config, record, block keys, wire format and errors; and the small client."""

__version__ = "0.1.0"
