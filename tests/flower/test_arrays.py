import numpy as np
import pytest
from flwr.app import Array, ArrayRecord

from beer_flwr.flower.arrays import from_record, to_record

VALUES = np.arange(24).reshape(2, 3, 4) - 7
ARRAYS = {
    **{kind: VALUES.astype(kind) for kind in ("f2", "f4", ">f4", "f8", "i8", "u1", "?")},
    "scalar": np.array(3, np.float32),
    "empty": np.zeros((0, 3), np.float32),
    "transposed": VALUES.astype(np.float32).T,
    "strided": VALUES.astype(np.float32)[:, ::2],
}


@pytest.mark.parametrize("name", ARRAYS)
def test_records_hold_the_arrays_that_flower_would_give_them(name):
    array = ARRAYS[name]
    ours, theirs = to_record({"a": array})["a"], Array(array)
    assert (ours.dtype, ours.shape, ours.stype) == (theirs.dtype, theirs.shape, theirs.stype)
    for read in (ours.numpy(), from_record(ArrayRecord({"a": theirs}))["a"]):
        np.testing.assert_array_equal(read, array, strict=True)
        assert read.flags.writeable


def test_an_array_is_read_by_its_data_and_not_by_its_labels():
    data = Array(VALUES.astype(np.float64)).data
    mislabelled = Array("float32", (48,), "numpy.ndarray", data)
    np.testing.assert_array_equal(from_record(ArrayRecord({"a": mislabelled}))["a"], VALUES)
