"""Every mechanism of a worker. What differs between context and generation workers is a `Role`."""
