"""The examples in the manual run, and its links resolve."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(dos|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.stem)
def test_the_examples_run(page, session, tmp_path):
    namespace = {"__name__": "__main__"}
    for number, (language, code) in enumerate(BLOCK.findall(page.read_text())):
        if language == "dos":
            session.interpreter.run(code, page.name)
        else:
            (file := tmp_path / f"{page.stem}-{number}.py").write_text(code)
            exec(compile(code, file, "exec"), namespace)
    runs = session.runs()
    assert [run for run in runs if session.get_run(run.id, latest=False).wait(60).state == "Error"] == []


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_resolve():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", re.sub("`[^`]*`", "", page.read_text())):
            target = page.parent / file if file else page
            assert target.exists() and (not anchor or anchor in list_anchors(target)), (page.name, file, anchor)
