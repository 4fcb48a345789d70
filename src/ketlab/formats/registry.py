"""The circuit formats, in the order of detection. A new format is one module and one entry here."""

from ketlab.formats.ir.definition import GATE_LIST_FORMAT, IR_FORMAT
from ketlab.formats.qasm.definition import QASM_FORMAT
from ketlab.formats.qcis.definition import QCIS_FORMAT

FORMATS = [QASM_FORMAT, QCIS_FORMAT, GATE_LIST_FORMAT, IR_FORMAT]
