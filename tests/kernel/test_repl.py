from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput
from pygments.token import Keyword, String
from support import run_jobdsl

from jobdsl.cli.repl import create_prompt, run_prompt_loop
from jobdsl.lang.lexer import ScriptLexer


def send_keys(session, keys):
    with create_pipe_input() as keyboard, create_app_session(keyboard, DummyOutput()):
        keyboard.send_text(f"{keys}\x04")
        run_prompt_loop(session, create_prompt(session).prompt)


def test_statements_span_lines_and_errors_do_not_end_the_repl(session, capsys):
    send_keys(session, "def f(x) {\rreturn x * 2\r}\rff(1)\rf(21)\rmavg?\r")
    output = capsys.readouterr()
    assert output.out.startswith("42\nmavg(X, window")
    assert "Unknown" in output.err


def test_history_is_kept_without_passwords(session):
    send_keys(session, "6 * 7\rif (false) login(`admin, `hunter2)\r")
    history = (session.home.path / "history").read_text()
    assert "6 * 7" in history
    assert "hunter2" not in history


def test_piped_input_is_a_script(home):
    assert run_jobdsl(input="x = 1..3\nsum x").stdout == "6\n"


def test_highlighting():
    tokens = list(ScriptLexer().get_tokens("select x from t where s = `A"))
    assert [text for kind, text in tokens if kind is Keyword] == ["select", "from", "where"]
    assert (String.Symbol, "`A") in tokens
