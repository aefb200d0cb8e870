from collections import OrderedDict

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

text = st.text(st.characters(exclude_categories=()))
dtypes = st.sampled_from(["?", "u1", "i2", "f2", "f4", "i8", "f8", "c8", "c16"]).map(np.dtype)
arrays = hnp.arrays(dtypes, hnp.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=12))
plain = st.none() | st.booleans() | st.integers() | st.floats() | text | st.binary(max_size=400)


def _containers(children):
    dicts = st.dictionaries(text | st.integers(), children, max_size=4)
    lists = st.lists(children, max_size=4)
    return dicts | dicts.map(OrderedDict) | lists | lists.map(tuple)


values = st.recursive(plain | arrays | dtypes.flatmap(hnp.from_dtype), _containers, max_leaves=12)
