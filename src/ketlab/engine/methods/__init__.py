"""The simulation methods: one module or package for each."""
