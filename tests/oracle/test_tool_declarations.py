"""A function is declared to the model as transformers declares it."""

from typing import Literal

import pytest

from nybble.tasks.tools import declaration


def forecast(city: str, days: list[int], unit: Literal["c", "f"], rain: float | None = None):
    """Looks up the weather.

    It may be wrong.

    Args:
        city: Its name, which may
            take two lines: like this.
        days: From today.
        unit: Of temperature.
        rain: The least to report.
    """


def now():
    """Tells the time."""


@pytest.mark.parametrize("tool", [forecast, now])
def test_a_declaration_is_transformers(tool):
    from transformers.utils import get_json_schema

    assert declaration(tool) == get_json_schema(tool)


def test_a_type_after_a_name_is_passed_over():
    """Google's style allows it. transformers refuses it."""

    def wait(days: int):
        """Waits.

        Args:
            days (int): From today.
        """

    properties = declaration(wait)["function"]["parameters"]["properties"]
    assert properties == {"days": {"type": "integer", "description": "From today."}}
