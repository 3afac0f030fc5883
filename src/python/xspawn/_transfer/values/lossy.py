"""Classes whose own pickling loses more than attributes, which left_out.py would restore.

Read against numpy 2.5, torch 2.13, pint 0.26, SymPy 1.14 and RDKit 2026.09.
"""

import operator
import sys
from typing import Any

from xspawn._transfer.values import reducers
from xspawn._transfer.values.reducers import Reduced


def _reduce_molecule(molecule: Any) -> Reduced | None:
    """Reduce a molecule whole. By default RDKit drops its properties and rounds its coordinates."""
    chemistry = sys.modules["rdkit.Chem.rdchem"]
    if type(molecule) not in (chemistry.Mol, chemistry.RWMol):
        return None
    options = chemistry.PropertyPickleOptions
    data = molecule.ToBinary(options.AllProps | options.CoordsAsDouble)
    return reducers.with_attributes(type(molecule), (data,), dict(vars(molecule)))


def _reduce_masked(array: Any) -> Reduced | None:
    """Reduce a masked array whole. numpy fills in a missing mask and a missing fill value."""
    numpy = sys.modules["numpy"]
    if type(array) is not numpy.ma.MaskedArray:
        return None
    return reducers.with_attributes(
        numpy.ndarray.view, (array.data, type(array)), dict(vars(array))
    )


def _reduce_group_element(element: Any) -> Reduced:
    """Reduce an element of a free group. Unpickling the group makes the elements' class anew."""
    return operator.methodcaller("dtype", tuple(element)), (element.group,)


for _name, _reducer in {
    "numpy.ma.MaskedArray": _reduce_masked,
    # A GraphModule would be traced again from its code, and lose what was noted on its graph.
    "torch.fx.graph_module.GraphModule": reducers.by_attributes,
    # Quantities and units would change from their own registry to pint's default one.
    "pint.facets.plain.quantity.PlainQuantity": reducers.by_attributes,
    "pint.facets.plain.unit.PlainUnit": reducers.by_attributes,
    "rdkit.Chem.rdchem.Mol": _reduce_molecule,
    "sympy.combinatorics.free_groups.FreeGroupElement": _reduce_group_element,
}.items():
    reducers.register(_name, _reducer, is_fuller=True)
