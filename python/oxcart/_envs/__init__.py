"""EnvPool. `pool` and `worker_set` run in the program, `worker` and `worker_loop` in workers."""
