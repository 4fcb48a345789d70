"""Parameter sweeps and training of variational circuits."""
