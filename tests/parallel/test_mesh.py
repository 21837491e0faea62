"""How the ranks are numbered and grouped."""

from itertools import product

import pytest

from manyheads.parallel.mesh import EXAMPLE_AXES, GRADIENT_AXES, Mesh

pytestmark = pytest.mark.quick

MESH = Mesh.of(tensor=2, pipeline=3, data=12, expert=2, shard_group=4)


def test_the_config_keys_become_named_axes():
    assert MESH._asdict() == {"pipeline": 3, "replica": 3, "shard": 2, "expert": 2, "context": 1, "tensor": 2}
    assert MESH.size_along(EXAMPLE_AXES) == 12


def test_a_context_group_is_neighbours_among_the_ranks_that_share_gradients():
    by_tokens = MESH.by_tokens(context=3)
    assert by_tokens.partition(GRADIENT_AXES) == MESH.partition(GRADIENT_AXES)
    assert by_tokens.partition(["context"])[:3] == [[0, 2, 4], [1, 3, 5], [6, 8, 10]]
    assert by_tokens.partition(EXAMPLE_AXES)[0] == [0, 6, 12, 18]


@pytest.mark.parametrize("axes", [["tensor"], ["pipeline"], ["tensor", "expert"], EXAMPLE_AXES, ["replica", "tensor"]])
def test_a_groups_members_differ_only_on_its_axes(axes):
    groups = {}
    for rank, place in enumerate(product(*map(range, MESH))):
        others = tuple(index for axis, index in zip(Mesh._fields, place, strict=True) if axis not in axes)
        groups.setdefault(others, []).append(rank)
    assert MESH.partition(axes) == list(groups.values())
