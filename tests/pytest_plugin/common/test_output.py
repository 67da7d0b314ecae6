from hypothesis import given
from hypothesis import strategies as st

from outlast._pytest.common.output import cut_sections


@given(st.lists(st.integers(0, 3000), max_size=5), st.integers(100, 4000))
def test_cut_sections_fit_and_keep_their_ends(sizes, limit):
    sections = [("title", "<" + "#" * size + ">") for size in sizes]
    cut = cut_sections(sections, limit)
    assert sum(text.count("#") for _, text in cut) <= limit
    assert all(text[0] + text[-1] == "<>" for _, text in cut)
    assert cut == sections or sum(sizes) + 2 * len(sizes) > limit
