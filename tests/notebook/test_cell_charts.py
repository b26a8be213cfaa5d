"""The charts and the exit of a Python cell that runs as a job."""

import json

import pytest

from jobdsl.display.documents import decode_charts
from jobdsl.display.views import load_view

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("source", "image_count"),
    [
        ("plt.plot([1, 2]);", 1),
        ("plt.plot([1, 2])\nplt.show()\nplt.plot([2, 1]);", 2),
        ("figure, axes = plt.subplots()\naxes.plot([1, 2])\nfigure.show()", 1),
        ("figure = plt.figure()\nfigure.show()\nplt.close(figure)", 1),
        ("plt.plot([1, 2])\nplt.close()", 0),
    ],
)
def test_each_figure_is_stored_once(notebook, source, image_count):
    run = notebook(f"%%submitJob --python\nimport matplotlib.pyplot as plt\n{source}").handle
    run.result(120)
    assert len(decode_charts(run.read_file(".charts"))[0]) == image_count


def test_a_shown_plotly_figure_is_stored(notebook):
    cell = "%%submitJob bars --python\nimport plotly.graph_objects as go\ngo.Figure(go.Bar(y=[1, 2])).show()"
    run = notebook(cell).handle
    run.result(120)
    (figure,) = decode_charts(run.read_file(".charts"))[1]
    assert json.loads(figure)["data"] == [{"y": [1, 2], "type": "bar"}]
    assert "Plotly charts" in notebook.html(notebook("%job bars"))


def test_a_styler_or_figure_that_ends_a_cell_has_a_preview(notebook):
    styled = notebook("%%submitJob --python\nimport pandas\npandas.DataFrame({'px': [1.5]}).style").handle
    assert load_view(styled.get_packed_result(120)).get_rows() == [[1.5]]
    drawn = notebook("%%submitJob --python\nfrom matplotlib.figure import Figure\nFigure()").handle
    assert load_view(drawn.get_packed_result(120)).media["image/png"][1:4] == b"PNG"


def test_a_cell_may_call_exit_or_quit(notebook):
    run = notebook("%%submitJob --python\ndef stop():\n    quit(3)\nexit()\nstop()").handle
    assert run.result(120) is None
