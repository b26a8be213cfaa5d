"""Playwright helpers that locate dashboard elements by role and accessible name."""

import os
import shutil

import pytest
from playwright.sync_api import expect

# Lists the controls that extend beyond the viewport, and the document if it scrolls horizontally.
OVERFLOW_SCRIPT = """() => [...document.querySelectorAll("button, input, select")]
    .filter((control) => control.checkVisibility() && control.getBoundingClientRect().right > innerWidth)
    .map((control) => control.outerHTML)
    .concat(document.documentElement.scrollWidth > innerWidth ? ["document"] : [])"""


def find_program(*names):
    """Return the path of the first of `names` that is installed. If none is, skip the test, or in CI fail it."""
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{names[0]} is not on PATH.")
    return path


def get_region(scope, name):
    return scope.get_by_role("region", name=name, exact=True)


def get_button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def get_field(scope, name):
    return scope.get_by_role("dialog").get_by_label(name, exact=True)


def get_run_badge(scope):
    return get_region(scope, "Run details").locator("h2 .badge")


def confirm_dialog(scope, label):
    """Click the dialog's button named `label` once it is enabled."""
    submit = get_button(scope.get_by_role("dialog"), label)
    expect(submit).to_have_attribute("aria-disabled", "false")
    submit.click()


def download_file(page, name, scope=None):
    with page.expect_download() as download_info:
        get_button(scope or page, name).click()
    return download_info.value


def assert_no_overflow(page):
    """Assert that no control extends beyond the viewport, and that `page` does not scroll horizontally."""
    assert page.evaluate(OVERFLOW_SCRIPT) == []
