"""Reverb's side of bench.replay. It needs TensorFlow 2.14 and NumPy 1, and so its own interpreter.

For each line of input, which is a budget, it prints the seconds of one draw.
"""

import sys
import tempfile

from bench.field import namespace
from bench.timing import typical_seconds

MOST_ROWS = 50_000  # It takes rows one by one from Python. A smaller table only favours it.


def main(workload: str, count: int, folder: str) -> None:
    namespace.enter()  # Reverb binds every interface. The imports start threads, so they follow.
    import reverb
    import tensorflow as tf

    from bench.replay_rows import ALPHA, DRAWS, PRIORITIES, make_rows

    rows, draws = make_rows(workload, count), DRAWS[workload]
    selectors, is_uniform = reverb.selectors, workload == "frames"
    table = reverb.Table(
        "rows",
        sampler=selectors.Uniform() if is_uniform else selectors.Prioritized(ALPHA),
        remover=selectors.Fifo(),
        max_size=count,
        rate_limiter=reverb.rate_limiters.MinSize(1),
        signature={name: tf.TensorSpec(leaf.shape[1:], leaf.dtype) for name, leaf in rows.items()},
    )
    server = reverb.Server([table], checkpointer=reverb.checkpointers.DefaultCheckpointer(folder))
    client = server.localhost_client()
    with client.trajectory_writer(1) as writer:
        for row in range(count):
            writer.append({name: leaf[row] for name, leaf in rows.items()})
            writer.create_item("rows", 1.0, {name: writer.history[name][-1] for name in rows})
    dataset = reverb.TrajectoryDataset.from_table_signature(
        client.server_address, "rows", 2 * draws
    )
    batches = iter(dataset.batch(draws))

    def work() -> None:
        keys = next(batches).info.key.numpy().tolist()
        if not is_uniform:
            client.mutate_priorities("rows", dict(zip(keys, PRIORITIES.tolist(), strict=True)))

    for line in sys.stdin:
        print(typical_seconds(work, float(line)), flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as checkpoints:
        main(sys.argv[1], min(int(sys.argv[2]), MOST_ROWS), checkpoints)
