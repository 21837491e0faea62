"""How the ranks are numbered and grouped."""

from itertools import product

import pytest

from manyheads.parallel.mesh import EXAMPLE_AXES, Mesh

pytestmark = pytest.mark.quick

MESH = Mesh.of(tensor=2, pipeline=3, data=12, expert=2, shard_group=4)


def test_the_config_keys_become_named_axes():
    assert MESH._asdict() == {"pipeline": 3, "replica": 3, "shard": 2, "expert": 2, "tensor": 2}
    assert MESH.size_along(EXAMPLE_AXES) == 12


@pytest.mark.parametrize("axes", [["tensor"], ["pipeline"], ["tensor", "expert"], EXAMPLE_AXES, ["replica", "tensor"]])
def test_a_groups_members_differ_only_on_its_axes(axes):
    groups = {}
    for rank, place in enumerate(product(*map(range, MESH))):
        others = tuple(index for axis, index in zip(Mesh._fields, place, strict=True) if axis not in axes)
        groups.setdefault(others, []).append(rank)
    assert MESH.partition(axes) == list(groups.values())
