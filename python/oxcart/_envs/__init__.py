"""EnvPool. Each of pool, crew and process uses the next; the rest run in other processes."""
