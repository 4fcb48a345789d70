"""The only importer of flagquantum and torch, which run in a worker process, and of cqlib."""
