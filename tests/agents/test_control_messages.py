import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from swarmsbl.agents.runtime import control_messages as control
from swarmsbl.protocols.endpoint.outcome import Outcome

SHAPES = array_shapes(min_dims=0, min_side=0, max_side=3) | st.sampled_from([(1, 1), (3, 3)])


@given(arrays(st.sampled_from(["<f8", ">f8", "<i8", "?"]), SHAPES))
def test_array_round_trips_through_control_message(array):
    sent = array.T
    received = control.decode_report(control.encode_message(Outcome(sent, (), frozenset(), 0, 0, {}))).result
    np.testing.assert_array_equal(received, sent, strict=True)
