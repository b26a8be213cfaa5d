import json
import sys

import jupyter_kernel_test
import psutil
import pytest
from jobdsl_kernel import spec
from support import run_jobdsl, wait_until


@pytest.fixture(scope="module", autouse=True)
def installed_kernel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("kernel")
    spec.install(prefix=str(directory))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JUPYTER_PATH", str(directory / "share/jupyter"))
        patch.setenv("JOBDSL_HOME", str(directory / "home"))
        patch.setenv("IPYTHONDIR", str(directory / "ipython"))
        yield


class TestKernel(jupyter_kernel_test.KernelTests):
    kernel_name = language_name = "jobdsl"
    file_extension = ".dos"
    code_hello_world = 'print "hello, world"'
    code_generate_error = 'throw "no"'
    code_inspect_sample = "mavg"
    completion_samples = ({"text": "getJobRet", "matches": {"getJobReturn"}},)
    complete_code_samples = ("1 + 1", "def f(x) {\n    return x\n}")
    incomplete_code_samples = ("def f(x) {", "x = [1,", "1 +")
    code_execute_result = (
        {"code": "1..3", "result": "[1,2,3]"},
        {"code": "table(1..10000000 as n)", "mime": "text/html"},
    )
    code_display_data = (
        {"code": "plot(1 2 3)", "mime": "image/png"},
        {"code": "plotHist(1 2 2)", "mime": "image/png"},
    )
    # The kernel has no pager, history or clear-output support.
    test_pager = test_history = test_history_range = test_history_search = test_clear_output = None
    test_execute_stderr = None

    def test_log_messages_go_to_stdout(self):
        self.flush_channels()
        (output,) = self.execute_helper('writeLog("careful")')[1]
        assert output["content"]["name"] == "stdout" and "careful" in output["content"]["text"]

    def test_completes_columns_and_explains_the_call_around_the_cursor(self):
        self.execute_helper("quotes = table(1 2 as bidPrice)")
        reply = self.kc.complete("select bid from quotes", 10, reply=True)["content"]
        assert (reply["matches"], reply["cursor_start"]) == (["bidPrice"], 7)
        help_text = self.kc.inspect("mavg(abs(x), ", reply=True)["content"]["data"]["text/plain"]
        assert help_text.startswith("mavg(X, window")

    def test_streams_output_and_can_be_interrupted(self):
        self.execute_helper("saved = 7; t = table(1..100000 as n)")
        infinite_loops = (
            "do { try { sleep(1) } catch (ex) {} } while (true)",
            "do { x = 1 } while (true)",
            "do { select sum(n) from t group by n % 100 } while (true)",
            "peach(def(n) { do { x = n } while (true) }, 1..500)",
            "ploop(def(n): peach(def(m) { sleep(3600000) }, 1..4), 1..2)",
        )
        for code in infinite_loops:
            self.flush_channels()
            self.kc.execute(f'print "began"\n{code}', stop_on_error=False)
            while self.kc.get_iopub_msg(timeout=60)["msg_type"] != "stream":
                pass
            self.km.interrupt_kernel()
            assert self.kc.get_shell_msg(timeout=60)["content"]["ename"] == "KeyboardInterrupt"
            while self.kc.get_iopub_msg(timeout=60)["content"].get("execution_state") != "idle":
                pass
        kernel = psutil.Process(self.km.provisioner.pid)
        # A loop that survived the interrupt would keep using the CPU.
        wait_until(lambda: kernel.cpu_percent(0.2) < 5)
        assert self.execute_helper("saved")[1][0]["content"]["data"]["text/plain"] == "7"


def test_install_records_this_interpreter(tmp_path):
    run_jobdsl("kernel", "install", "--prefix", tmp_path)
    assert json.loads((tmp_path / "share/jupyter/kernels/jobdsl/kernel.json").read_text())["argv"][0] == sys.executable
    assert run_jobdsl("kernel", "install", "--user", "--prefix", tmp_path, check=False).returncode == 2
