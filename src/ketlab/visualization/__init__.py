"""Diagrams and plots. The functions exported here return a PNG, and import matplotlib lazily."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ketlab.visualization.circuit.raster import render_png as render_png
    from ketlab.visualization.device.maps import draw_device_map as draw_device_map
    from ketlab.visualization.device.maps import draw_topology_map as draw_topology_map
    from ketlab.visualization.energies import plot_energy_landscape as plot_energy_landscape
    from ketlab.visualization.energies import plot_loss_curve as plot_loss_curve
    from ketlab.visualization.estimates import plot_expectations as plot_expectations
    from ketlab.visualization.outcomes import plot_amplitudes as plot_amplitudes
    from ketlab.visualization.outcomes import plot_histogram as plot_histogram
    from ketlab.visualization.states import plot_bloch_spheres as plot_bloch_spheres
    from ketlab.visualization.states import plot_gauges as plot_gauges
    from ketlab.visualization.states import plot_unitary as plot_unitary
    from ketlab.visualization.states import plot_wire_values as plot_wire_values
else:
    _EXPORTS_BY_MODULE = {
        "device.maps": ("draw_device_map", "draw_topology_map"),
        "energies": ("plot_energy_landscape", "plot_loss_curve"),
        "estimates": ("plot_expectations",),
        "outcomes": ("plot_amplitudes", "plot_histogram"),
        "circuit.raster": ("render_png",),
        "states": ("plot_bloch_spheres", "plot_wire_values", "plot_gauges", "plot_unitary"),
    }

    def __getattr__(name: str) -> Any:
        for module_name, exports in _EXPORTS_BY_MODULE.items():
            if name in exports:
                return getattr(import_module(f"{__name__}.{module_name}"), name)
        raise AttributeError(name)
