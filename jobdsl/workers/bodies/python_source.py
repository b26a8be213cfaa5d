"""Python source that runs at module level, as a cell or a file does. Its parameters are global variables."""

import ast
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from jobdsl.api.execution import Execution
from jobdsl.api.parameters.binding import RUN_DATE, bind_python_values, get_run_parameters
from jobdsl.api.parameters.python_statements import list_python_statements
from jobdsl.api.parameters.statements import build_signature, find_defaults
from jobdsl.pickling.sources import register_lines, split_lines
from jobdsl.scheduling.records import Parameter
from jobdsl.workers.bodies import pack_last_value
from jobdsl.workers.bodies.main_module import Namespace

_OVERRIDE_FUNCTION_NAME = "__parameter__"


@dataclass
class PythonProgram:
    """The source and inputs of a program, which can run here or in a child that multiprocessing spawns."""

    source: str
    filename: str
    parameters: dict[str, Parameter]
    # For each index in the module's body, the parameters whose default that statement assigns.
    default_names: dict[int, list[str]] = field(default_factory=dict)

    @classmethod
    def from_source(cls, source: str, filename: str, execution: Execution) -> Self:
        """Create the program for `execution`. Raise `Error` for a parameter that `source` does not use."""
        program = cls(source, filename, execution.task.parameters)
        if program.parameters or RUN_DATE in source:
            statements = list_python_statements(source, program.parse())
            signature = build_signature(statements, is_script=False)
            signature.check_names(program.parameters, Path(filename).name)
            program.parameters = get_run_parameters(execution, signature.input_names)
            for name, statement in find_defaults(statements).items():
                if name in program.parameters:
                    program.default_names.setdefault(statements.index(statement), []).append(name)
        return program

    def parse(self) -> ast.Module:
        """Parse the source, and register it so that tracebacks show it even if its file changes."""
        register_lines(self.filename, split_lines(self.source))
        return ast.parse(self.source, self.filename)

    def evaluate(self, main: Namespace) -> Any:
        """Run the program in the namespace `main`, and return the value of its last expression."""
        module = self.parse()
        if self.parameters:
            main |= bind_python_values(self.parameters, {}) | {_OVERRIDE_FUNCTION_NAME: self._override_default}
        for index, names in sorted(self.default_names.items(), reverse=True):
            overrides = ast.parse("\n".join(f"{name} = {_OVERRIDE_FUNCTION_NAME}({name!r}, {name})" for name in names))
            for node in ast.walk(overrides):
                ast.copy_location(node, module.body[index])
            module.body[index + 1 : index + 1] = overrides.body
        last_statement = module.body.pop() if module.body and isinstance(module.body[-1], ast.Expr) else None
        # Compile both first, so that nothing runs if either has a syntax error.
        statements = compile(module, self.filename, "exec")
        expression = (
            compile(ast.Expression(last_statement.value), self.filename, "eval")
            if isinstance(last_statement, ast.Expr)
            else None
        )
        exec(statements, main)
        return eval(expression, main) if expression else None

    def run(self, main: Namespace, execution: Execution) -> bytes | None:
        """Run the program in the module `main` for `execution`, and return its packed value."""
        return pack_last_value(self.evaluate(main), execution.write)

    def _override_default(self, name: str, default: Any) -> Any:
        return bind_python_values({name: self.parameters[name]}, {name: default})[name]
