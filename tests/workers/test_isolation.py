"""Each run of Python code has a process of its own, which ends as a program does."""

import errno
import gzip
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import msgspec
import psutil
import pytest
from support import is_alive, wait_until

from jobdsl.workers.ledger import Ledger


def run_file(session, name, source, **options):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(source)
    run = session.submit(name, **options)
    run.wait(120)
    return run


def test_runs_retries_and_callbacks_each_get_a_process(shared_session):
    def record_pid(*_):
        with Path("pids").open("a") as file:
            print(os.getpid(), file=file)
        raise ValueError

    shared_session.submit(record_pid, retries=2, retry_delay=0, on_complete=record_pid)
    wait_until(lambda: Path("pids").exists() and len(Path("pids").read_text().split()) == 4)
    assert len(set(Path("pids").read_text().split())) == 4


def test_only_the_items_of_one_map_share_a_process(shared_session):
    def get_pid(_=None):
        return os.getpid()

    first, second = ({run.result(60) for run in shared_session.map(get_pid, range(30))} for _ in range(2))
    assert len(first) < 30
    assert not first & second
    assert shared_session.submit(get_pid).result(60) not in first | second
    wait_until(lambda: not any(map(is_alive, first | second)))


def test_a_finished_map_has_flushed_its_files(shared_session):
    def write(number):
        vars(sys).setdefault("out", Path("mapped").open("a")).write(f"{number}\n")  # noqa: SIM115

    for run in shared_session.map(write, range(5)):
        run.result(60)
    assert sorted(Path("mapped").read_text().split()) == list("01234")


def test_threads_exit_handlers_and_open_files_are_done_when_a_run_is_finished(shared_session):
    source = """
import atexit, concurrent.futures, gzip, pathlib, threading, time
def late():
    time.sleep(0.2)
    print("from the thread")
    plain.write("thread\\n")
plain, packed = open("plain.txt", "w"), gzip.open("packed.gz", "wt")
packed.write("packed")
pool = concurrent.futures.ThreadPoolExecutor()
pool.submit(plain.write, "pool\\n").result()
threading.Thread(target=late).start()
threading.Thread(target=time.sleep, args=[600], daemon=True).start()
atexit.register(lambda: (plain.write("atexit\\n"), print("from atexit")))
None
"""
    run = run_file(shared_session, "ends.py", source)
    assert gzip.decompress(Path("packed.gz").read_bytes()) == b"packed"
    assert Path("plain.txt").read_text() == "pool\nthread\natexit\n"
    assert [line[27:] for line in run.log().splitlines()[1:]] == ["from the thread", "from atexit", "The job is done."]


def test_a_process_left_behind_neither_prints_into_the_next_run_nor_dies_of_its_timeout(shared_session):
    def start_orphan():
        return subprocess.Popen("while :; do echo leftover || exit; sleep 0.02; done", shell=True).pid

    pid = shared_session.submit(start_orphan).result(60)
    try:
        run = shared_session.submit(time.sleep, 600, timeout=0.3)
        assert run.wait(60).failure == "timeout"
        assert "leftover" not in run.log()
        shared_session.submit(abs, 1).result(60)
        assert is_alive(pid)
    finally:
        os.kill(pid, signal.SIGKILL)


def test_a_process_that_the_body_forks_reports_nothing(shared_session):
    source = "import os, sys\nif not (pid := os.fork()):\n    sys.exit(3)\nos.waitpid(pid, 0)[1] >> 8"
    run = run_file(shared_session, "forks.py", source)
    assert (run.result(), run.log().count("The job is done")) == (3, 1)


def test_a_users_module_shadows_one_that_the_template_has_imported(shared_session):
    Path("desk").mkdir(exist_ok=True)
    Path("desk/calendar.py").write_text("HOLIDAYS = 7")
    assert run_file(shared_session, "desk/eod.py", "import calendar\ncalendar.HOLIDAYS").result() == 7
    assert run_file(shared_session, "other.py", "import calendar\ncalendar.isleap(2028)").result() is True


def test_a_file_has_its_module_annotations(shared_session):
    source = "import __main__, typing\nlimit: int = 1\ntyping.get_type_hints(__main__) == {'limit': int}"
    assert run_file(shared_session, "annotated.py", source).result() is True


def test_preloading_changes_no_result(shared_session):
    random_source = "import numpy.random, random\nfloat(numpy.random.rand()), random.random()"
    first, second = (run_file(shared_session, "draws.py", random_source).result() for _ in range(2))
    assert first[0] != second[0] and first[1] != second[1]
    late_import_source = (
        "import os, sys\nos.environ['NUMPY_MADVISE_HUGEPAGE'] = '0'\nwas_there = 'numpy' in sys.modules\n"
    )
    late_import_source += "import numpy\nwas_there"
    assert run_file(shared_session, "late.py", late_import_source).result() is False


def test_a_dead_runs_last_output_is_masked(shared_session):
    source = "import os, urllib.parse\nprint(urllib.parse.quote(os.environ['API_TOKEN']))\nos.abort()"
    run = run_file(shared_session, "dies.py", source)
    assert "SIGABRT" in run.record().error and "<API_TOKEN>" in run.record().error
    assert "AAA111" not in run.record().error + run.log()


def test_displayed_figures_are_stored_even_if_the_run_fails(shared_session):
    source = """
import matplotlib.pyplot as plt
plt.plot([1, 2])
plt.show()
plt.savefig("first.svg")
plt.plot([2, 1])
print("lines:", len(plt.gca().lines))
plt.show()
1 / 0
"""
    run = run_file(shared_session, "charts.py", source)
    assert [png[1:4] for png in msgspec.msgpack.decode(run.read_file(".charts"))] == [b"PNG", b"PNG"]
    assert "lines: 1" in run.log()
    assert "line2d" in Path("first.svg").read_text()


@pytest.mark.slow
def test_a_scripts_plot_is_stored(shared_session):
    run = run_file(shared_session, "plots.dos", "plot(1..3)")
    assert [png[1:4] for png in msgspec.msgpack.decode(run.read_file(".charts"))] == [b"PNG"]


@pytest.mark.parametrize("target", ["template", "idle child"])
@pytest.mark.parametrize("signal_number", [signal.SIGSTOP, signal.SIGKILL])
def test_an_idle_process_that_was_stopped_or_killed_blocks_no_run(shared_session, target, signal_number):
    template = psutil.Process(shared_session.submit(os.getppid).result(60))
    idle_children = wait_until(
        lambda: [child for child in template.children() if child.status() == psutil.STATUS_SLEEPING]
    )
    for process in [template] if target == "template" else idle_children:
        process.send_signal(signal_number)
        wait_until(lambda process=process: not is_alive(process.pid) or process.status() == psutil.STATUS_STOPPED)
    assert shared_session.submit(os.getppid).result(60)


def test_a_run_whose_template_is_killed_is_an_error_and_ends(shared_session):
    run = shared_session.submit(lambda: (print(os.getpid(), os.getppid()), time.sleep(600)))
    wait_until(lambda: run.log().count("\n") == 2)
    pid, template = map(int, run.log().split()[-2:])
    assert psutil.Process() not in psutil.Process(template).parents()
    os.kill(template, signal.SIGKILL)
    assert run.wait(60).failure == "died"
    wait_until(lambda: not is_alive(pid))


def test_runs_continue_after_their_directory_is_removed(shared_session):
    shared_session.submit(abs, 1).result(60)
    subprocess.run(["rm", "-r", shared_session.home.run_files], check=True)
    run = shared_session.submit(bytes, 10_000)
    assert len(run.result(60)) == 10_000 and "done" in run.log()


def test_a_template_is_replaced_when_its_packages_change(session, tmp_path, monkeypatch):
    (packages := tmp_path / "site-packages").mkdir()
    monkeypatch.syspath_prepend(packages)
    before = session.submit(os.getppid).result(60)
    assert session.submit(os.getppid).result(60) == before
    (packages / "new-1.0.dist-info").mkdir()
    assert session.submit(os.getppid).result(60) != before


def test_where_forking_is_unsafe_each_run_starts_an_interpreter(session):
    session.home.create()
    session.home.env_file.write_text("JOBDSL_START_METHOD=spawn")
    first, second = (session.submit(lambda: (print("out"), hash("a"))[1]) for _ in range(2))
    assert first.result(60) != second.result(60)
    assert " out\n" in first.log()


def test_the_env_file_reaches_the_interpreter_itself(session):
    session.home.create()
    session.home.env_file.write_text("PYTHONHASHSEED=7")
    expected = subprocess.check_output([sys.executable, "-c", "print(hash('a'))"], env={"PYTHONHASHSEED": "7"})
    assert session.submit(lambda: hash("a")).result(60) == int(expected)


@pytest.mark.slow
def test_a_pause_waits_for_the_table_write_of_a_child_process(session):
    child = """
import os, time, jobdsl
with jobdsl.connect().interpreter.context.uninterruptible():
    print("writing", flush=True)
    while not os.path.exists("written"):
        time.sleep(0.01)
time.sleep(600)
"""
    python = sys.executable
    run = session.submit(lambda: subprocess.run([python, "-c", child]))
    wait_until(lambda: " writing" in run.log())
    run.pause()
    assert session.submit(abs, -1).result(60) == 1
    assert run.status() == "Pausing"
    Path("written").touch()
    wait_until(lambda: run.status() == "Paused")
    assert run.cancel() == "Aborted"


def test_scripts_stay_in_a_warm_process_unless_they_leave_another_behind(shared_session):
    def get_shell_parent_pid(command):
        run = run_file(shared_session, "shell.dos", f'shell("{command} echo $PPID")')
        return run.log().splitlines()[1].split()[-1]

    first = get_shell_parent_pid("")
    assert get_shell_parent_pid("sleep 5 >/dev/null 2>&1 &") == first
    assert get_shell_parent_pid("") != first


def test_a_run_can_be_cancelled_when_its_ledger_cannot_be_written(session, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    run = session.submit(lambda: (print(os.getpid()), time.sleep(600)))
    wait_until(lambda: run.log().count("\n") == 2)
    pid = int(run.log().split()[-1])
    monkeypatch.setattr(Ledger, "append", raise_disk_full)
    assert run.cancel() == "Aborted"
    wait_until(lambda: not is_alive(pid))
    assert session.submit(abs, -1).result(60) == 1


def test_a_secret_that_the_body_loads_is_masked(shared_session, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("vendor.env").write_text("VENDOR_KEY=loaded-later")
    Path("vendor.py").write_text("import dotenv, os\ndotenv.load_dotenv('vendor.env')\nKEY = os.environ['VENDOR_KEY']")

    def fetch(number):
        print("item", number, end=" ", flush=True)
        import vendor

        print(vendor.KEY)
        raise ValueError(vendor.KEY)

    for number, run in enumerate(shared_session.map(fetch, range(3))):
        assert "ValueError: <VENDOR_KEY>" in run.wait(60).error
        assert f" item {number} <VENDOR_KEY>\n" in run.log() and "loaded-later" not in run.log()


@pytest.mark.parametrize(
    ("line", "error"),
    [
        ("sys.exit('no data')", "ends.py, line 2: sys.exit('no data') -> The job exited with 'no data'."),
        ("ctypes.string_at(0)", "ends.py, line 2: ctypes.string_at(0) -> The worker was killed by SIGSEGV."),
        ("os._exit(3)", "The worker exited with status 3 before the run ended."),
        ("os._exit(0)", ""),
        ("os.execlp('true', 'true')", ""),
    ],
)
def test_a_program_outcome_follows_its_exit_status(shared_session, line, error):
    record = run_file(shared_session, "ends.py", f"import ctypes, os, sys\n{line}").record()
    assert record.state == ("Error" if error else "Finished") and record.error.startswith(error)


def test_a_run_does_not_ignore_the_signals_that_its_host_does(session):
    before = {number: signal.signal(number, signal.SIG_IGN) for number in (signal.SIGINT, signal.SIGHUP)}
    try:
        handlers = session.submit(lambda: [repr(signal.getsignal(number)) for number in (2, 1)]).result(60)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    assert handlers == [repr(signal.default_int_handler), repr(signal.SIG_DFL)]
