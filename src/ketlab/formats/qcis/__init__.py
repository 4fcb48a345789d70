"""QCIS, the instruction format of the Tianyan cloud."""
