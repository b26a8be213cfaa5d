"""The magics. Each is a method whose docstring is its help and whose decorators are its flags."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import click
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import no_var_expand

from jobdsl.api.click_options import as_run_flag, date_option, job_flags, run_date_flag, schedule_flags, split_names
from jobdsl.api.definition.bodies import PreparedBody, prepare_script_body
from jobdsl.api.handles import JobHandle, RunHandle
from jobdsl.api.listing_rows import describe_run_marks
from jobdsl.api.session import Session, connect
from jobdsl.dashboard.messages import capture_warnings
from jobdsl.errors import Error, NotFound, Timeout, suggest_name
from jobdsl.notebook import job_magics
from jobdsl.notebook.argument_parser import NAME_AND_FILE, MagicParser, name_argument
from jobdsl.notebook.cards import Card, CardField
from jobdsl.notebook.completion import Completer
from jobdsl.notebook.hints import replace_commands_with_magics
from jobdsl.notebook.job_cards import build_job_card, build_run_card, build_run_report, build_submission_card

if TYPE_CHECKING:
    from jobdsl.lang import Interpreter
    from jobdsl.notebook.cell_output import CellOutput

_python_flag = click.option("--python", is_flag=True, help="The cell is Python, not script.")
_SCHEDULE_FILE_PARSER = MagicParser("%scheduleJob", job_magics.schedule_file)


def _add_run_selector(method: Callable[..., Any]) -> Any:
    """Add the arguments that select a run to `method`."""
    is_run = click.option("--run", "is_run", is_flag=True, help="NAME is a run's ID, even if a job has that name.")
    return name_argument(date_option(is_run(method)))


class Magics:
    """The magics of one shell, which share a session and an interpreter."""

    def __init__(self, shell: InteractiveShell) -> None:
        self._shell = shell

    @functools.cached_property
    def session(self) -> Session:
        """The session. It connects on first use, so that a cell after `%load_ext` can still select the home."""
        return connect()

    @functools.cached_property
    def interpreter(self) -> Interpreter:
        """The interpreter.

        It displays charts under the cell, and logs to stdout because Jupyter shows stderr in red.
        """
        from IPython.display import display

        interpreter = self.session.interpreter
        interpreter.context.show = lambda bundle: display(bundle, raw=True)
        interpreter.context.log = interpreter.context.write
        return interpreter

    def call_with_session(self, parser: MagicParser, line: str) -> Card:
        """Call a function of `job_magics` through `parser`, and add the session's warnings to its card."""
        guard = self.session.notebook_guard
        previous_ignored_count = guard.ignored_count
        with capture_warnings(self.session) as warnings:
            card: Card = parser.call(self.session, line)
        card.warnings += warnings
        if guard.ignored_count > previous_ignored_count and card.handle:
            card.badges = ["ignored"]
        return card

    @click.option(
        "-i", "--input", "inputs", metavar="NAMES", multiple=True, callback=split_names, help="Pass these in."
    )
    @click.option(
        "-o", "--output", "outputs", metavar="NAMES", multiple=True, callback=split_names, help="Take these out."
    )
    def run_script_cell(self, cell: str, inputs: list[str] | None, outputs: list[str] | None) -> CellOutput | None:
        """Run the cell as script. Its variables and functions last until the kernel stops.

        DataFrames, arrays and plain values pass both ways, as copies: %%dos -i trades -o bars
        """
        from jobdsl.notebook.cell_output import CellOutput

        namespace = self._shell.user_ns
        for name in inputs or ():
            if name not in namespace:
                raise Error(f"The notebook has no variable '{name}'.{suggest_name(name, namespace)}")
            self.session[name] = namespace[name]
        value = self.interpreter.run(cell, "<cell>")
        namespace.update({name: self.session[name] for name in outputs or ()})
        with self.interpreter.activate():
            return None if value is None else CellOutput(value)

    def evaluate_script_line(self, line: str) -> Any:
        """Evaluate script text, and return its value converted to Python, NumPy or pandas.

        bars = %dos select max(Price) from trades group by Symbol
        """
        from jobdsl.values import to_python

        with self.interpreter.activate():
            return to_python(self.interpreter.run(line, "%dos"))

    def schedule_line(self, line: str) -> JobHandle | Card:
        """Schedule a function, with the arguments of the script function scheduleJob, or a file, with flags.

        %scheduleJob jobId, jobDesc, jobFunc, scheduleTime, startDate, endDate, frequency,
                     [days], [onComplete], [priority], [parallelism], [any job option by keyword]

        %scheduleJob `eod, "End of day", makeBars{`XNYS}, 17:23m, 2027.01.01, 2027.12.31, 'W', 1..5

        jobFunc and onComplete may name Python functions of the notebook. Running the line again replaces the job,
        and keeps its history.
        """
        if NAME_AND_FILE.match(line):
            return self.call_with_session(_SCHEDULE_FILE_PARSER, line)
        from jobdsl.notebook.schedule_line_magic import schedule_from_line

        return schedule_from_line(self.interpreter, line, self._shell.user_ns)

    @name_argument
    @_python_flag
    @schedule_flags
    @job_flags
    def schedule_cell(self, cell: str, name: str, python: bool, **options: Any) -> Card:
        """Schedule the cell: %%scheduleJob eod --at 17:23 --on mon-fri

        Its last expression is the value of each run. Running the cell again replaces the job, and keeps its history.
        A Python cell is stored with the imports, functions and values of the notebook that it uses.
        """
        body, captured = self._prepare_body(cell, name, python, options)
        with capture_warnings(self.session) as warnings:
            card = build_job_card(self.session.schedule(name, body, **options))
        card.fields += captured
        card.warnings = warnings
        return card

    @click.argument("name", default="cell")
    @_python_flag
    @run_date_flag
    @job_flags
    def submit_cell(self, cell: str, name: str, python: bool, **options: Any) -> Card:
        """Run the cell now, in the background. Its output goes to its log."""
        body, captured = self._prepare_body(cell, name, python, options)
        card = build_submission_card(self.session.submit(body, name=name, **options))
        card.fields += captured
        return card

    @_add_run_selector
    @click.option("-f", "--follow", is_flag=True, help="Keep printing until the run ends.")
    def get_job_message(self, name: str, day: str | None, is_run: bool, follow: bool) -> None:
        """Print the log of a job's latest run, or of a run by its ID."""
        run = self.session.get_run(name, day, latest=not is_run)
        # An interrupt stops following the log, but does not stop the run.
        with contextlib.suppress(KeyboardInterrupt):
            for chunk in run.follow(progress=True) if follow else [run.log() or f"{build_run_card(run)}\n"]:
                print(chunk, end="", flush=True)

    @_add_run_selector
    @click.option("-w", "--wait", is_flag=True, help="Wait for the run to end.")
    def get_job_return(self, name: str, day: str | None, is_run: bool, wait: bool) -> Any:
        """Return the value of a job's latest run, or of a run by its ID. A table is a DataFrame."""
        run = self.session.get_run(name, day, latest=not is_run)
        if not wait and run.record().active:
            if self.session.notebook_guard.ignore_wait(run.id):
                return None
            raise Timeout(f"The job [{run.id}] is not complete yet. Add --wait to wait for it.")
        if marks := describe_run_marks(run.record()):
            self.session.emit_warnings(f"{run.id}: {marks}")
        return run.result()

    @_add_run_selector
    def show_job(self, name: str, day: str | None, is_run: bool) -> Card:
        """Show a job's latest run, or a run by its ID: its results, log and source, and what has changed."""
        try:
            return build_run_report(self.session, self.session.get_run(name, day, latest=not is_run))
        except NotFound as error:
            if day or not any(view.job.name == name for view in self.session.jobs(name)):
                raise
            card = build_job_card(self.session.job(name))
            card.warnings.append(str(error))
            return card

    @name_argument
    @date_option
    @as_run_flag
    def debug_job(self, name: str, day: str | None, as_run: bool) -> None:
        """Repeat a job's latest run here, and open the debugger where it fails: %debugJob eod --date 2027-01-04

        It has the run's date, parameters, inputs and table versions. Table writes go to a copy, and nothing is sent or
        recorded.
        """
        from jobdsl.workers.debugging.launcher import debug_job

        debug_job(self.session, name, day, as_run, relays_input=True)

    def show_dashboard(self) -> Any:
        """Show the live dashboard."""
        from jobdsl.dashboard.widget import JobsWidget

        return JobsWidget(self.session)

    def _prepare_body(
        self, cell: str, name: str, python: bool, options: dict[str, Any]
    ) -> tuple[PreparedBody, list[CardField]]:
        """Return the job body for `cell`, and card fields that list what it captured from the notebook."""
        parameters = options["parameters"] or {}
        if not cell.strip():
            raise Error("The cell is the job's body, and it is empty.")
        if python:
            from jobdsl.api.definition.capture import Capture

            capture = Capture(cell, self._shell.user_ns, parameters)
            return capture.draft(name), [CardField(*entry) for entry in capture.summary()]
        from jobdsl.lang import serialize_script
        from jobdsl.notebook.language_detection import is_probably_python

        try:
            # The magic itself is line 1 of the cell.
            frozen = serialize_script(self.interpreter, f"\n{cell}", f"<{name}>", parameters)
        except Error:
            if is_probably_python(cell, self._shell.user_ns):
                raise Error("This cell looks like Python, and was read as script. Add --python.") from None
            raise
        return prepare_script_body(frozen, name), []


def _create_parsers(functions: Mapping[str, Callable[..., Any]]) -> dict[str, MagicParser]:
    return {name: MagicParser(name, function) for name, function in functions.items()}


_METHOD_PARSERS = _create_parsers(
    {
        "%%dos": Magics.run_script_cell,
        "%%scheduleJob": Magics.schedule_cell,
        "%%submitJob": Magics.submit_cell,
        "%getJobMessage": Magics.get_job_message,
        "%getJobReturn": Magics.get_job_return,
        "%job": Magics.show_job,
        "%debugJob": Magics.debug_job,
        "%jobs": Magics.show_dashboard,
    }
)
_SESSION_PARSERS = _create_parsers(
    {
        "%scheduleNotebook": job_magics.schedule_notebook,
        "%submitJob": job_magics.submit_file,
        "%editJob": job_magics.edit_job,
        "%runJob": job_magics.run_job,
        "%rerunJob": job_magics.rerun_job,
        "%backfillJob": job_magics.backfill_job,
        "%exportJobs": job_magics.export_jobs,
        "%applyJobs": job_magics.apply_jobs,
    }
)


def register_magics(shell: InteractiveShell) -> Magics:
    """Register the magics, their completer and the formatters of handles with `shell`."""
    magics = Magics(shell)
    for name, parser in _METHOD_PARSERS.items():
        _register_magic(shell, name, parser.help, functools.partial(parser.call, magics))
    for name, parser in _SESSION_PARSERS.items():
        _register_magic(shell, name, parser.help, functools.partial(magics.call_with_session, parser))
    _register_magic(shell, "%dos", magics.evaluate_script_line.__doc__, magics.evaluate_script_line)
    help = f"{inspect.getdoc(magics.schedule_line)}\n\n{_SCHEDULE_FILE_PARSER.help}"
    _register_magic(shell, "%scheduleJob", help, magics.schedule_line)
    Completer(magics, _METHOD_PARSERS | _SESSION_PARSERS | {"%scheduleJob": _SCHEDULE_FILE_PARSER}).install(shell)
    formatters: Any = shell.display_formatter
    formatters.mimebundle_formatter.for_type(JobHandle, _render_job_handle)
    formatters.mimebundle_formatter.for_type(RunHandle, lambda run: {"text/html": build_run_card(run)._repr_html_()})
    return magics


def _render_job_handle(handle: JobHandle) -> dict[str, str]:
    if not handle.change:
        handle.get_status()  # Refreshes `handle.view`.
    return build_job_card(handle)._repr_mimebundle_()


def _register_magic(shell: InteractiveShell, name: str, help: str | None, call: Callable[..., Any]) -> None:
    def magic(line: str, *cell: str) -> Any:
        try:
            result = call(line, *cell)
        except Error as error:
            error.args = tuple(replace_commands_with_magics(item) if type(item) is str else item for item in error.args)
            raise
        if isinstance(result, Card):
            result.warnings = list(map(replace_commands_with_magics, result.warnings))
        return result

    magic.__doc__ = help
    shell.register_magic_function(no_var_expand(magic), "cell" if name[1] == "%" else "line", name.lstrip("%"))
