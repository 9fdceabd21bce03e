import dataclasses

import jax
import numpy as np
import pytest

import jaxplan
from jaxplan.models.status import Checked


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Novel(Checked):
    field: object
    status: object = None


def test_small_arrays_are_shown_in_full():
    decision = jaxplan.Decision(*map(np.array, (1, [-np.inf, 0.1234567], [0, 16], 5)))
    assert repr(decision) == (
        "Decision\n  status    TRUNCATED\n  action    1\n"
        "  q_values  [-inf, 0.123457]\n  visits    [0, 16]"
    )


def test_a_large_batch_is_counted():
    status, bound = np.zeros((40, 50), np.int32), np.linspace(0, 0.5, 2000).reshape(40, 50)
    values = np.ones((40, 50, 100), np.float32).cumsum(-1)
    status[0, :3], bound[0, :3], values[0, :3], values[1, 0, 0] = 4, np.nan, np.nan, -np.inf
    solution = jaxplan.Solution(values, values > 99, None, bound, np.ones_like(status), status)
    assert str(solution).splitlines() == [
        "Solution, a batch of [40, 50]",
        "  status       1,997 CONVERGED, 3 INVALID",
        "  values       float32[40, 50, 100], from 1 to 100, 1 -inf, 300 nan",
        "  policy       bool[40, 50, 100], 1,997 true",
        "  error_bound  0.5 at worst, 3 nan",
        "  iterations   int32[40, 50], all 1",
    ]


@pytest.mark.parametrize("kind", Checked.__subclasses__(), ids=lambda kind: kind.__name__)
def test_every_record_prints_while_traced_and_with_other_leaves(kind):
    record = kind(*[np.zeros(3, np.int32)] * len(dataclasses.fields(kind)))
    texts = []
    shapes = jax.eval_shape(lambda traced: texts.append(repr(traced)) or traced, record)
    assert texts[0].startswith(f"{kind.__name__}, a batch of [3]\n")
    assert texts[0].replace(", traced", "") == repr(shapes) != texts[0]
    assert repr(jax.tree.map(lambda _: "x" * 10**4, record)).count("x") < 1000


def test_awkward_fields():
    deleted = jax.device_put(np.ones(3, np.int32))
    deleted.delete()
    for value, text in [
        (deleted, "int32[3]"),
        (jax.random.key(0), "key<fry>[]"),
        (np.ones((0, 2), np.int8), "int8[0, 2]"),
        ({"stock": np.ones(10**6), "day": np.ones(2)}, "dict of 2 arrays"),
        (Novel(np.ones(10**6)), "Novel(field, status)"),
        (0, "0"),
    ]:
        assert repr(Novel(value)) == f"Novel\n  field  {text}"
    assert repr(Novel(None, np.array(99))) == "Novel\n  status  99"
