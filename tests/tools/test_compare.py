import sys
from pathlib import Path

import pytest

import compare

MOCK_SCRIPT = """
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.event_file_writer import EventFileWriter
from from_the_checkout import POINTS
writer = EventFileWriter("runs/one")
for step, time in POINTS:
    writer.add_event(Event(step=step, wall_time=time, summary={"value": [{"tag": "loss", "simple_value": 1}]}))
writer.close()
"""


def runs(*seconds, steps=100, arrived=True):
    usage = {"process_seconds": 9, "peak_mb": 300}
    return [{"train_seconds": x, "steps": steps, "reached_stop_reward": arrived, **usage} for x in seconds]


def test_a_lead_is_taken_seed_by_seed():
    ours = runs(1, 2, 4)
    rate, race = (compare.cells(runs(10, 4, 20, steps=200), ours, is_race) for is_race in (False, True))
    assert rate == ["20.0 (10.0 to 50.0) a second", "2.50 (1.00 to 5.00)", "9", "300"]
    assert race[:2] == ["10.0 (4.0 to 20.0) s", "5.00 (2.00 to 10.00)"]


def test_a_side_that_never_arrived_gives_no_ratio():
    late, ours = compare.cells(runs(8, arrived=False), runs(2), True), runs(2, arrived=False)
    assert late[:2] == ["8.0 (8.0 to 8.0) s; 1 never arrived", "over 4.00 (4.00 to 4.00)"]
    assert compare.cells(runs(8), ours, True)[1] == "none"


@pytest.mark.slow
def test_a_script_is_timed_between_its_logged_points():
    Path("from_the_checkout.py").write_text("POINTS = (100, 50.0), (200, 51.0), (300, 54.0)")
    result = compare.measure_by_log([sys.executable, "-c", MOCK_SCRIPT], "loss", import_path=Path.cwd())
    assert (result["steps"], result["train_seconds"]) == (200, 4)
