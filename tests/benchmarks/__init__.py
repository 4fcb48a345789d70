"""Speed measurements against peers. Run them with `python -m tests.benchmarks`."""
