"""The `acyclic_siblings` contract does not detect a cycle through a package's __init__.py."""

from graphlib import TopologicalSorter

import grimp


def test_module_graph_has_no_cycle():
    graph = grimp.build_graph("ketlab", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    TopologicalSorter(imports).prepare()  # raises CycleError, which lists the modules
