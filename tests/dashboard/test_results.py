"""Results on the page, in a real browser."""

import nbformat
import pandas as pd
import pytest
from browsing import download_file, get_button, get_region
from nbformat.v4 import new_code_cell, new_notebook
from playwright.sync_api import expect

pytestmark = pytest.mark.slow

# A cell whose script tries to read the parent page.
SANDBOX_PROBE_CELL = """
from IPython.display import HTML
HTML('''<p id="seen"></p><script>
const tried = (look) => { try { return String(look()) } catch { return "refused" } };
seen.textContent = JSON.stringify([
    () => parent.document.title, () => parent.location.href, () => document.cookie, () => localStorage.length,
    () => origin, () => /token/.test(document.baseURI + document.referrer + location.href),
].map(tried));
fetch("/api").catch(() => seen.textContent += " no network");
</script>''')
"""


def test_a_table_is_paged_and_downloaded_in_full(page, server, session, monkeypatch):
    monkeypatch.setattr("jobdsl.dashboard.downloads.PART_BYTES", 1000)

    def body():
        import pandas as pd

        trades = pd.DataFrame({"id": range(120), "px": [123456789.55] * 120})
        return {"total": trades.px[:1].sum(), "detail": {"trades": trades}}

    run = session.submit(body, name="eod")
    page.goto(f"{server.url}#run=eod")
    value = get_region(page, "Value")
    expect(value.locator("tbody tr")).to_have_text(["total123456789.55", "detailA dictionary of 1 item"])
    value.get_by_role("button", name="Open detail").click()
    value.get_by_role("button", name="Open trades").click()
    get_button(page, "Next").click()
    expect(value.locator("tbody tr").first).to_have_text("5150123456789.55")
    get_button(page, "Last").click()
    page.reload()
    expect(value.locator("tbody tr")).to_have_count(20)

    expected = run.result()["detail"]["trades"]
    for name, suffix, read in (
        ("exact CSV", "csv", pd.read_csv),
        ("CSV for spreadsheets", "spreadsheet.csv", pd.read_csv),
        ("Parquet", "parquet", pd.read_parquet),
    ):
        file = download_file(page, f"Download {name}")
        assert file.suggested_filename == f"eod-{run.record().date}-detail-trades.{suffix}"
        pd.testing.assert_frame_equal(read(file.path()), expected)


def test_an_executed_notebook_is_shown_in_a_frame_that_cannot_reach_the_page(page, server, session):
    cells = [
        "import pandas as pd\npd.DataFrame({'book': ['fx']})",
        SANDBOX_PROBE_CELL,
        "import plotly.graph_objects as go\ngo.Figure(go.Bar(y=[1, 2, 3]))",
        "import matplotlib.pyplot as plt\nplt.plot([1, 2]);",
    ]
    nbformat.write(new_notebook(cells=[*map(new_code_cell, cells)]), "report.ipynb")
    session.submit("report.ipynb").result()
    page.goto(f"{server.url}#run=report")
    frame = page.frame_locator("iframe")
    expect(frame.get_by_role("cell", name="fx")).to_be_visible()
    expect(frame.locator("img[src^='data:image/png']")).to_have_count(1)
    expect(frame.locator(".barlayer .point")).to_have_count(3)
    expect(frame.locator("#seen")).to_have_text('["refused","refused","refused","refused","null","false"] no network')
    assert len(nbformat.read(download_file(page, "Download the notebook").path(), 4).cells) == 4


def test_the_charts_of_a_python_job_are_shown(page, server, session):
    def body():
        import matplotlib.pyplot as plt

        for numbers in ([1, 2], [2, 1]):
            plt.plot(numbers)
            plt.show()

    session.submit(body, name="charts").result()
    page.goto(f"{server.url}#run=charts")
    expect(get_region(page, "Charts").get_by_role("img")).to_have_count(2)
    assert page.get_by_alt_text("Chart 2").evaluate("(image) => image.decode().then(() => image.naturalWidth)") > 100
