"""`baton plan`: sizes a cluster by running the real routers, scheduler and cache in virtual time."""
