"""`baton bench`: fixed workloads against any OpenAI server."""
