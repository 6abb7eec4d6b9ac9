"""What the tests share: sample trees, a strict comparer, child processes and ways to wait."""
