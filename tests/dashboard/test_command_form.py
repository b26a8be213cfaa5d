"""Commands and intervals in the dashboard's form, in a real browser."""

import pytest
from browsing import confirm_dialog, get_button, get_field, get_region
from playwright.sync_api import expect

from jobdsl.scheduling.requests import GetDefinition

pytestmark = pytest.mark.slow


def test_command_is_scheduled_and_edited(page, serve, stage):
    session = stage.session
    page.goto(serve(session).url)
    get_button(page, "Schedule a notebook").click()
    command = "cd /tmp\n  echo 'a, b'"
    for name, value in {"Name": "poll", "Command": command, "Every": "90s", "Between": "09:00..16:00"}.items():
        get_field(page, name).fill(value)
    expect(get_region(page, "Preview")).to_contain_text("every 1 minute 30 seconds from 09:00 to 16:00")
    confirm_dialog(page, "Schedule")
    get_button(page, "Edit").click()
    expect(get_field(page, "Command")).to_have_value(command)
    get_field(page, "Command").fill(f"{command}\ntrue")
    get_field(page, "Every").fill("5m")
    confirm_dialog(page, "Save")
    expect(page.get_by_role("dialog")).to_have_count(0)
    definition = session.request(GetDefinition("poll"))
    assert definition.program.body.code.decode() == f"{command}\ntrue"
    assert definition.schedule.describe() == "every 5 minutes from 09:00 to 16:00"
