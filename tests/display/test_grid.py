"""The table renderer that cards, the dashboard, mail and the terminal share."""

import numpy as np

from jobdsl.display.grid import Grid
from jobdsl.display.tables import TableView


def test_columns_align_by_display_width_regardless_of_styles():
    grid = Grid(["NAME", "N"], [["收盘价", "1"], ["a", "22"]])
    assert grid.to_lines() == ["NAME    N", "收盘价  1", "a       22"]
    assert grid.to_lines(style_cell=lambda name, cell: f"[{cell}]" if name == "NAME" else cell)[2] == "[a]       22"
    assert grid.to_text() == "  NAME   N\n收盘价   1\n     a  22"


def test_html_escapes_every_string_and_truncates_long_cells():
    html = Grid(["<n>"], [["<c>" + "x" * 300]], ['"t"'], "<caption>").to_html()
    assert '<th title="&quot;t&quot;">&lt;n&gt;</th>' in html
    assert f"<td>&lt;c&gt;{'x' * 197}…</td>" in html
    assert "&lt;caption&gt;" in html


def test_a_preview_keeps_the_first_and_last_rows_and_reports_omitted_columns():
    table = TableView([f"c{index}" for index in range(101)], [np.arange(61)] * 101, 61)
    grid = Grid.preview_table(table, "Caption")
    assert [row[0] for row in grid.rows] == [*map(str, range(10)), "…", *map(str, range(51, 61))]
    assert {len(row) for row in [grid.names, grid.types, *grid.rows]} == {100}
    assert grid.caption == "Caption (the first 100 are shown)"
