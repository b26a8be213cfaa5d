"""The tests of command jobs. Collected here, they get a home that sends its runs to the cluster."""

# ruff: noqa: F401
import pytest
from jobs.test_commands import (
    test_inputs_are_variables_and_never_code,
    test_parent_lends_its_resource_to_its_children,
    test_pause_stops_the_command,
    test_shell_file_uses_its_interpreter_line,
)

pytestmark = pytest.mark.slow
