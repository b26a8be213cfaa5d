"""Under nbval, each notebook gets a home of its own and finds the script kernel, without touching the user's files."""

import tempfile
from pathlib import Path

import pytest
from jobdsl_kernel import spec


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item):
    """A notebook's kernel starts while its first cell is set up, before any fixture could run."""
    if item.cell_num:
        return (yield)
    directory = tempfile.TemporaryDirectory()
    scratch = Path(directory.name)
    item.config.add_cleanup(directory.cleanup)
    item.config.option.nbval_sanitize_with = Path(__file__).with_name("sanitize.cfg")
    spec.install(prefix=directory.name)
    variables = {
        "JUPYTER_PATH": scratch / "share/jupyter",
        "JOBDSL_HOME": scratch / "home",
        "JOBDSL_BACKGROUND": "false",
        "IPYTHONDIR": scratch / "ipython",
        "TMPDIR": scratch,
        "TZ": "UTC",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, str(value))
        return (yield)
