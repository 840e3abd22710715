"""Browser tests of the report of a live mission."""

import pytest

import swarmsbl
from swarmsbl.coordinator.report.run import write_report

pytestmark = pytest.mark.browser


def test_playback_shows_metrics_of_each_robot(open_report, tmp_path):
    overrides = {"swarm.agents": 3, "patrol.steps": 12, "patrol.snapshots": 2, "patrol.range": 0}
    result = swarmsbl.run("patrol", overrides, out=tmp_path, in_memory=True)
    page = open_report(write_report(result), phone=True)
    captions, canvas = page.locator("#live .robots output"), page.locator("#live canvas").first
    page.locator("#live output", has_text="After step 6").wait_for()
    initial_screenshot = canvas.screenshot()
    for caption, rmse in zip(captions.all_inner_texts(), result.timeline[0].rmse, strict=True):
        assert caption.startswith(f"RMSE {rmse:.4g} from 6 readings\n360 s stale")
    page.locator("#live button").click()
    page.locator("#live output", has_text="Gathered").wait_for()
    assert all("36 readings\nup to date" in caption for caption in captions.all_inner_texts())
    assert canvas.screenshot() != initial_screenshot
    assert page.evaluate("document.documentElement.scrollWidth") <= 375


def test_playback_shows_truth_of_each_moment(open_report, tmp_path):
    overrides = {"swarm.agents": 2, "patrol.steps": 12, "patrol.snapshots": 2, "patrol.step_s": 150}
    page = open_report(
        write_report(swarmsbl.run("plume", overrides, out=tmp_path, in_memory=True)), phone=True
    )
    page.locator("#live output", has_text="After step 6").wait_for()
    # The plume points north-east at 900 s, and east at 1800 s.
    read_green = "canvas => canvas.getContext('2d').getImageData(250, 110, 1, 1).data[1]"
    green_on_axis = page.locator("#live .truth").evaluate(read_green)
    page.get_by_role("slider", name="Moment").fill("1")
    assert page.locator("#live .truth").evaluate(read_green) < green_on_axis - 60
    assert page.evaluate("document.documentElement.scrollWidth") <= 375


def test_crashed_robot_is_shown_until_its_crash_and_bytes_match_headline(open_report, tmp_path):
    overrides = {"swarm.agents": 3, "patrol.steps": 12, "patrol.snapshots": 2, "patrol.range": "inf"}
    overrides["radio.crash"] = [{"agent": 1, "round": 9}]
    page = open_report(write_report(swarmsbl.run("patrol", overrides, out=tmp_path, in_memory=True)))
    page.locator("#live output", has_text="After step 6").wait_for()
    status = page.locator("#live .robots output").nth(1)
    assert "from 18 readings" in status.inner_text()
    page.get_by_role("slider", name="Moment").fill("2")
    assert status.inner_text().startswith("Lost")
    total_bytes = page.locator(".highlights li", has_text="broadcast").locator("strong").inner_text()
    assert page.locator("#live .controls output").inner_text().endswith(f"1 group, {total_bytes} sent")
