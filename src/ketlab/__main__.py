"""`python -m ketlab` is the `ketlab` command."""

from ketlab.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
