"""The dense-state core that simulation methods, training and eigensolvers share.

`lowering.py` turns gates into rotations, `scheduling.py` turns those into a program of passes, and
`program.py` runs it. `kernels/__init__.py` defines the terms, and docs/engine.md has an example.
"""
