"""The interpreter: holds a session's variables and functions, and compiles and runs scripts against them."""

import os
import re
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from itertools import groupby
from typing import NamedTuple

from lark import Tree

from jobdsl.lang.compiler import compile_function, compile_script
from jobdsl.lang.global_scope import HomeGlobalScope
from jobdsl.lang.linker import Link, Namespace
from jobdsl.lang.metacode import Code
from jobdsl.lang.resolver import Resolver
from jobdsl.lang.runtime_errors import convert_errors
from jobdsl.lang.scope import Scope
from jobdsl.lang.symbol_table import Access, SymbolTable
from jobdsl.syntax.errors import ParseError
from jobdsl.syntax.nodes import EMPTY_SPAN, Definition, Metacode, Source, Span
from jobdsl.syntax.parser import make_source, parse
from jobdsl.values import Function, Value, call_function
from jobdsl.values.arguments import as_function
from jobdsl.values.context import Context, get_context

RECURSION_LIMIT = 5000
MAX_CACHED_SCRIPT_LENGTH = 10_000
MAX_CACHED_SCRIPTS = 256
DECLARATION_KEYWORDS = ("def", "defg", "use", "const")


class _CachedScript(NamedTuple):
    program: Callable[[], Value]
    identifiers: set[str]
    state: Hashable


class Interpreter:
    """Runs scripts in sequence, and retains the variables and functions that they define."""

    def __init__(self, context: Context | None = None) -> None:
        self.context = context or Context()
        self.variables: dict[str, Value] = {}
        self.session_id = int.from_bytes(os.urandom(6))
        self.constants: set[str] = set()
        self.namespace = Namespace()
        self.global_scope = HomeGlobalScope(self.context)
        self._compiled: dict[Source, _CachedScript] = {}
        sys.setrecursionlimit(max(sys.getrecursionlimit(), RECURSION_LIMIT))

    @property
    def functions(self) -> dict[str, Function]:
        """The functions that the session has defined."""
        return {name: link.function for name, link in self.namespace.links.items() if link.is_defined}

    def run(self, source: str, filename: str = "<input>") -> Value:
        """Run the script `source`, and return the value of its last statement if that is an expression."""
        text = make_source(source, filename)
        result = None
        with self.activate():
            self.global_scope.refresh()
            cached = self._compiled.get(text)
            if cached and cached.state == self._get_cache_state(cached.identifiers):
                return cached.program()
            batches = _split_batches(parse(text))
            for batch in batches:
                result = self._compile(text, batch, is_cacheable=len(batches) == 1)()
        return result

    def check(self, source: str, filename: str = "<input>", syntax_only: bool = False, is_strict: bool = False) -> None:
        """Raise the first error that static analysis finds in `source`.

        If `syntax_only` is true, ignore name errors. If `is_strict` is, report unsupported functions inside `try` too.
        """
        with self.activate():
            names = self.make_symbol_table(self.variables, lenient=syntax_only)
            names.is_strict = is_strict
            self.resolve(make_source(source, filename), names)

    def call(self, function: Value, /, *args: Value, **kwargs: Value) -> Value:
        """Call `function`, a function value or a function name, and return its result."""
        with self.activate():
            return call_function(
                self.get_function(function) if isinstance(function, str) else function, *args, **kwargs
            )

    def get_function(self, name: str) -> Function:
        with self.activate():
            self.global_scope.refresh()
            names = self.make_symbol_table({})
            return as_function(Scope({}, {}).evaluate(names.resolve_callee(name, EMPTY_SPAN)), name)

    def parse_expression(self, text: str, variables: Mapping[str, Value], modules: list[str] | None = None) -> Code:
        source = make_source(text, "<expression>")
        names = self.make_symbol_table(variables)
        full_span = Span(source, 0, len(source.text))
        for module in modules or []:
            names.use_module(module, full_span)
        return parse_metacode(source, names, variables)

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Make this the current interpreter for built-ins, and convert exceptions to errors with script locations."""
        self.global_scope.context = context = self.context
        previous = context.interpreter
        context.interpreter = self
        try:
            with context.activate(), convert_errors():
                yield
        finally:
            context.interpreter = previous or self

    def make_symbol_table(self, variables: Mapping[str, Value], *, lenient: bool = False) -> SymbolTable:
        names = SymbolTable(self.namespace, self.global_scope, lenient=lenient)
        names.frame.variables = dict.fromkeys(variables, Access.FREE)
        names.frame.variables |= dict.fromkeys(self.constants & variables.keys(), Access.CONSTANT)
        return names

    def resolve(self, source: Source, names: SymbolTable) -> None:
        """Resolve all of `source` against `names` without running it.

        Unknown names are accepted after a `go` that follows a call such as `run`, which may define them.
        """
        for batch in _split_batches(parse(source)):
            Resolver(source, names).resolve_script(batch)
            names.allows_unknown_names = names.may_define_names

    def _get_cache_state(self, identifiers: set[str]) -> Hashable:
        """Return the session state on which the compilation of a script with these `identifiers` depends."""
        variables = frozenset(self.variables.keys() & identifiers)
        return Link.generation, tuple(self.namespace.used.values()), variables, variables & self.constants

    def _compile(self, source: Source, batch: list[Tree], *, is_cacheable: bool) -> Callable[[], Value]:
        names = self.make_symbol_table(self.variables)
        loaded_view_count = self.global_scope.loaded_view_count
        statements = Resolver(source, names).resolve_script(batch)
        self.namespace.used = names.used
        self.constants = {name for name, access in names.frame.variables.items() if access is Access.CONSTANT}
        definitions = [node for node in statements if isinstance(node, Definition) and node.name]
        links = self.namespace.links
        links |= {name: link for name, (link, _) in names.declared.items()}
        # Callers are compiled against the new parameters, and a function may be called above its definition.
        for name in {definition.name or "" for definition in definitions}:
            links[name].define(names.declared[name][1])
        for definition in reversed(definitions):
            links[definition.name or ""].define(compile_function(definition))
        program = compile_script(statements, names.frame.references, links, self.variables)
        if (
            is_cacheable
            and len(source.text) <= MAX_CACHED_SCRIPT_LENGTH
            and self.global_scope.loaded_view_count == loaded_view_count
        ):
            self._cache_script(source, program)
        return program

    def _cache_script(self, source: Source, program: Callable[[], Value]) -> None:
        """Cache `program`, so that a repeated `source`, such as a query in a Python loop, is compiled only once."""
        identifiers = set(re.findall(r"\w+", source.text))
        if identifiers.isdisjoint(DECLARATION_KEYWORDS):
            if len(self._compiled) >= MAX_CACHED_SCRIPTS:
                self._compiled.clear()
            self._compiled[source] = _CachedScript(program, identifiers, self._get_cache_state(identifiers))


def parse_metacode(source: Source, names: SymbolTable, variables: Mapping[str, Value]) -> Code:
    """Parse `source` as one expression, and return it as metacode over `variables`."""
    wrapped = Source(source.filename, f"<\n{source.text.rstrip().rstrip(';')}\n>", first_line=0)
    match Resolver(wrapped, names).resolve_statements(parse(wrapped).children):
        case [Metacode(body)]:
            return Scope(variables, names.frame.references).quote(body)
    raise ParseError("Expected one expression.", Span(source, 0, len(source.text)))


def get_current_interpreter() -> Interpreter:
    """Return the interpreter of the current context, or a new one if it has none."""
    context = get_context()
    return context.interpreter or Interpreter(context)


def parse_expression(text: str) -> Code:
    """Parse `text` as metacode over the variables of the current session."""
    interpreter = get_current_interpreter()
    return interpreter.parse_expression(text, interpreter.variables)


def _split_batches(script: Tree) -> list[list[Tree]]:
    """Split the statements of `script` into batches at each `go`."""
    return [list(batch) for is_go, batch in groupby(script.children, lambda tree: tree.data == "go") if not is_go]
