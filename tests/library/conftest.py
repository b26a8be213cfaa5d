import pytest

from jobdsl.lang import Interpreter
from jobdsl.values import from_python, to_python
from jobdsl.values.context import Context


@pytest.fixture
def evaluate(tmp_path):
    """Return a function that runs `code` with `variables` and returns the result as a Python value."""
    interpreter = Interpreter(Context(home=tmp_path))

    def evaluate(code, **variables):
        interpreter.variables.update({name: from_python(value) for name, value in variables.items()})
        return to_python(interpreter.run(code))

    return evaluate
