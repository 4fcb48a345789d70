"""The stdio server with one more row in the table of output kinds, and no other change."""

import runpy

from ketlab.engine.output_kinds import OUTPUT_KINDS, Figure, OutputKind, Readout, ValueFormat

# At module level, because a worker process imports the main module again.
OUTPUT_KINDS["mean_purity"] = OutputKind(
    "mean_purity",
    Readout.EXPECTATIONS,
    ValueFormat.REAL_ARRAY,
    Figure.GAUGE,
    pauli_letters="XYZ",
    transform=lambda output, bloch: (1 + bloch @ bloch / len(output.wires)) / 2,
    max_value=1,
)

if __name__ == "__main__":
    runpy.run_module("ketlab", run_name="__main__")
