"""The YAML config: its shape in `schema`, how a file is read in `reader`, other engines' keys in `foreign`."""
