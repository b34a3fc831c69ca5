"""`Limits` refuses values that would only fail later, in the middle of a request."""

import pytest

from aifei.mcp import Limits


@pytest.mark.parametrize(
    ("name", "value"),
    [("max_calls", "100"), ("max_message", None), ("drain", -1), ("page_size", 0), ("keep_alive", float("nan"))],
)
def test_a_bad_limit_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=f"Limits.{name} must be a number"):
        Limits(**{name: value})
