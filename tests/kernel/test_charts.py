import base64
import warnings

import pytest
from matplotlib import font_manager
from matplotlib.figure import Figure

import jobdsl


@pytest.fixture
def draw(session, monkeypatch):
    """Return a function that runs a script and returns the figure that it displayed."""
    figures = []
    bundles = []
    save = Figure.savefig

    def record_and_save(figure, *args, **kwargs):
        figures.append(figure)
        save(figure, *args, **kwargs)

    monkeypatch.setattr(Figure, "savefig", record_and_save)
    session.interpreter.context.show = bundles.append

    def draw(code):
        session.run(code)
        assert base64.b64decode(bundles.pop()["image/png"]).startswith(b"\x89PNG")
        return figures.pop()

    return draw


def test_lines_take_their_names_labels_and_titles(draw):
    (axes,) = draw('plot(table(1 2 as a, 3 4 as b), 10 20, ["$\\\\bad$", "x", "y"], stacking=true)').axes
    assert {line.get_label(): line.get_xydata().tolist() for line in axes.lines} == {
        "a": [[10, 1], [20, 2]],
        "b": [[10, 4], [20, 6]],
    }
    assert (axes.get_title(), axes.get_xlabel(), axes.get_ylabel()) == ("$\\bad$", "x", "y")


def test_bars_pies_and_histograms(draw):
    assert [bar.get_width() for bar in draw("plot(3 5, `A`B, , BAR)").axes[0].patches] == [3, 5]
    assert [text.get_text() for text in draw("plot(1 3, `A`B, , PIE)").axes[0].texts if "%" in text.get_text()] == [
        "25%",
        "75%",
    ]
    assert [bar.get_height() for bar in draw("plotHist(1 1 3 NULL 9, 2, 0:4)").axes[0].patches] == [2, 1]


def test_several_axes_and_surfaces(draw):
    assert len(draw("plot([1 2, 300 400], 09:30m 09:31m, extras={multiYAxes: true})").axes) == 2
    assert draw("plot(1..6$2:3, title=`t`a`b`c, chartType=SURFACE)").axes[0].get_zlabel() == "c"


def test_chinese_is_drawn_in_a_font_that_has_it(draw):
    if not any("CJK" in path for path in font_manager.findSystemFonts()):
        pytest.skip("No Noto CJK font is installed.")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Glyph .* missing")
        figure = draw('plot(table(1 2 as 价格), ["甲", "乙"], ["收盘价", "日期", "元"], COLUMN)')
    assert len(figure.axes[0].title.get_fontfamily()) == 2


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("plot(`a`b)", "must be a vector of numbers"),
        ("plot(1 2, 1 2 3)", r"labels must have one item per point \(2\), not 3"),
        ("plot(1..9999, , , COLUMN)", "at most 5,000"),
        ("plot(1 2, chartType=99)", "chartType must be one of"),
        ("plotHist(1 2, 0)", "binNum must be"),
    ],
)
def test_invalid_arguments_are_rejected(session, code, message):
    with pytest.raises(jobdsl.Error, match=message):
        session.run(code)


def test_without_a_screen_the_script_continues(session, capsys):
    assert session.run("plot(1 2); 3") == 3
    assert "no screen" in capsys.readouterr().err
