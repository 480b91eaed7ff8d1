"""A refusal must show --columns that work."""

import json
import re
import shlex

import pytest


def remedies(read, cause):
    """Calls read(), which must refuse for this cause. Returns each --columns that the message shows."""
    with pytest.raises(Exception, match=cause) as refusal:
        read()
    assert type(refusal.value).__name__ in ("DatasetError", "BadInput")
    return [json.loads(shlex.split(x)[0]) for x in re.findall(r"--columns ('\{.*?\}')", str(refusal.value))]
