"""The generation role: decode to the end."""
