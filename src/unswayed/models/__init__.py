"""Built-in networks, users' own, and their weights."""
