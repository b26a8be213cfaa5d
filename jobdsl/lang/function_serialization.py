"""Serializes functions for jobs and function views.

A function is stored as its source and that of every script function it calls, so it survives upgrades of Python and of
jobdsl, and later redefinitions do not affect it. Bound arguments and captured variables use the value codec.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, NamedTuple

from jobdsl.errors import Error
from jobdsl.lang.compiler import compile_function
from jobdsl.lang.functions import AdverbFunction, Composition, ScriptFunction
from jobdsl.lang.interpreter import Interpreter, parse_metacode
from jobdsl.lang.linker import Declared, Link, Namespace
from jobdsl.lang.metacode import Code
from jobdsl.lang.resolver import Resolver, parse_declaration
from jobdsl.lang.symbol_table import Access, GlobalScope, SymbolTable
from jobdsl.syntax import nodes as n
from jobdsl.syntax.errors import ScriptError, get_line_number
from jobdsl.syntax.parser import make_source, parse
from jobdsl.syntax.printer import unparse
from jobdsl.values import Dictionary, Function, Partial, Tuple, Value, codec, typestr
from jobdsl.values.arguments import as_function
from jobdsl.values.context import get_context
from jobdsl.values.registry import get_builtin

_include_locations: ContextVar[bool] = ContextVar("jobdsl_include_locations", default=True)


class Bundle(NamedTuple):
    """A function and its transitive callees, as JSON.

    `code` lists each function's source, its captured names, and the target of each name that it calls: an index into
    the list, or the name of a built-in. `locations` lists each function's file and line.
    """

    code: str
    locations: str


class FrozenScript(Function):
    """A script as a function. Each call runs it in a new interpreter, with the keyword arguments as variables."""

    name = "script"
    parameters = ()

    def __init__(self, source: str, filename: str, functions: Mapping[str, Function]) -> None:
        self.source = source
        self.filename = filename
        self.functions = functions

    def __call__(self, /, *args: Value, **kwargs: Value) -> Value:
        self.bind(args, {})
        interpreter = Interpreter(get_context())
        interpreter.variables.update(kwargs)
        interpreter.namespace.links |= {name: Link(function) for name, function in self.functions.items()}
        return interpreter.run(self.source, self.filename)


def serialize_function(function: Function) -> bytes:
    """Serialize `function` and its callees. Raise `Error` if a shared table that they reference does not exist."""
    if not isinstance(function, Function):
        raise Error(f"Expected a function, not {typestr(function)}.")
    if interpreter := get_context().interpreter:
        _check_tables(
            interpreter,
            (
                table
                for script_function in _collect_script_functions(function)
                for table in script_function.definition.tables
            ),
        )
    return codec.encode(function)


def serialize_script(
    interpreter: Interpreter, source: str, filename: str = "<cell>", parameter_names: Iterable[str] = ()
) -> bytes:
    """Serialize the script `source` with the session functions that it calls.

    The script may read the variables in `parameter_names`, but not those of the session.
    """
    with interpreter.activate():
        interpreter.global_scope.refresh()
        names = interpreter.make_symbol_table(dict.fromkeys(parameter_names))
        names.inaccessible_variables = interpreter.variables
        interpreter.resolve(make_source(source, filename), names)
        called = {name: link.function for name, link in names.frame.references.items() if link.is_defined}
        functions = {name: function for name, function in called.items() if name not in names.declared}
        if not names.may_define_names:
            _check_tables(interpreter, (table for table in names.frame.tables if table.name not in names.shared))
        return serialize_function(FrozenScript(source, filename, functions))


def deserialize_function(interpreter: Interpreter, serialized: bytes) -> Function:
    """Return the function that `serialize_function` or `serialize_script` encoded as `serialized`."""
    with interpreter.activate():
        return _decode_function(serialized)


def _decode_function(serialized: bytes) -> Function:
    return as_function(codec.decode(serialized), "The stored function")


def compute_fingerprint(serialized: bytes) -> str:
    """Return a hash of the function `serialized` that ignores its source locations."""
    token = _include_locations.set(False)
    try:
        return hashlib.sha256(codec.encode(codec.decode(serialized))).hexdigest()
    finally:
        _include_locations.reset(token)


def get_function_source(serialized: bytes) -> str:
    """Return the source of the function `serialized`, preceded by the definitions that it depends on."""
    function = _decode_function(serialized)
    parts = [
        script_function.definition.span.text
        for script_function in reversed(_collect_script_functions(function))
        if script_function.definition.name
    ]
    if isinstance(function, FrozenScript):
        parts.append(function.source)
    elif not (isinstance(function, ScriptFunction) and function.definition.name):
        parts.append(function.to_string())
    return "\n\n".join(dict.fromkeys(parts))


def _check_tables(interpreter: Interpreter, tables: Iterable[n.Name]) -> None:
    for table in tables:
        if not interpreter.global_scope.is_shared(table.name):
            message = f"Unknown table '{table.name}'. A job sees its arguments, and shared and stored tables."
            raise ScriptError(message, table.span)


def _collect_script_functions(root: Value) -> list[ScriptFunction]:
    """Return the distinct script functions that `root` contains or calls, callers first."""
    visited: dict[int, Value] = {}
    stack = [root]
    while stack:
        if not isinstance(value := stack.pop(), Function) or id(value) in visited:
            continue
        visited[id(value)] = value
        if isinstance(value, ScriptFunction):
            stack += [link.function for link in value.definition.references.values()]
            stack += value.captured.values()
        elif isinstance(value, Composition):
            stack += [value.first, value.second]
        elif isinstance(value, FrozenScript):
            stack += value.functions.values()
        elif isinstance(value, Partial | AdverbFunction):
            stack += [*getattr(value, "fixed", {}).values(), value.function]
    return [value for value in visited.values() if isinstance(value, ScriptFunction)]


def _build_bundle(root: n.Definition) -> Bundle:
    generation, cached = vars(root).get("bundle", (None, None))
    if generation == Link.generation:
        return cached
    definitions = [root]
    positions = {id(root): 0}
    code = []
    for definition in definitions:
        calls: dict[str, int | str] = {}
        for name, link in sorted(definition.references.items()):
            if not link.is_defined:
                raise ScriptError(f"This calls '{name}', which has no definition.", definition.span)
            if not isinstance(link.function, ScriptFunction):
                calls[name] = link.function.name
                continue
            callee = link.function.definition
            calls[name] = positions.setdefault(id(callee), len(definitions))
            if calls[name] == len(definitions):
                definitions.append(callee)
        code.append([definition.span.text, definition.captures, calls])
    locations = [[definition.span.source.filename, get_line_number(definition.span)] for definition in definitions]
    bundle = Bundle(json.dumps(code), json.dumps(locations))
    vars(root)["bundle"] = Link.generation, bundle
    return bundle


@lru_cache(maxsize=512)
def _load_bundle(bundle: Bundle) -> ScriptFunction:
    code, locations = json.loads(bundle.code), json.loads(bundle.locations)
    sources = [
        n.Source(filename, _parenthesize_lambda(text), line)
        for (text, *_), (filename, line) in zip(code, locations, strict=True)
    ]
    trees = [parse(source).children[0] for source in sources]
    links = [Link(parse_declaration(tree) if tree.data == "definition" else Declared("")) for tree in trees]
    for (_, captures, calls), source, tree, link in zip(code, sources, trees, links, strict=True):
        called = {
            name: links[target] if isinstance(target, int) else Link(get_builtin(target))
            for name, target in calls.items()
        }
        names = SymbolTable(Namespace(links=called), GlobalScope())
        # A lambda's text lacks the `try` that may have surrounded it.
        with names.enter_try(), names.enter_function([n.Parameter(name) for name in captures]):
            resolver = Resolver(source, names)
            definition = (
                resolver.resolve_function(tree) if tree.data == "definition" else resolver.resolve_expression_list(tree)
            )
        assert isinstance(definition, n.Definition)
        link.define(compile_function(definition))
    assert isinstance(links[0].function, ScriptFunction)
    return links[0].function


def _parenthesize_lambda(text: str) -> str:
    """Return `text`, parenthesized if it is a multi-line lambda, which parses only inside brackets."""
    tokens = text.replace("(", " ( ", 1).split(maxsplit=2)
    has_name = text.startswith("@") or (tokens[0] in ("def", "defg") and tokens[1] != "(")
    return text if has_name or "\n" not in text else f"({text})"


def _dump_function(function: ScriptFunction) -> Tuple:
    code, locations = _build_bundle(function.definition)
    return Tuple([code, locations if _include_locations.get() else "", *function.captured.values()])


def _load_function(parts: Any) -> ScriptFunction:
    code, locations, *captured = parts
    function = _load_bundle(Bundle(code, locations))
    return (
        function.bind_captures(dict(zip(function.definition.captures, captured, strict=True))) if captured else function
    )


def _dump_script(script: FrozenScript) -> Tuple:
    functions = Dictionary.from_fields(dict(sorted(script.functions.items())))
    return Tuple([script.source, script.filename if _include_locations.get() else "", functions])


def _load_script(parts: Any) -> FrozenScript:
    source, filename, functions = parts
    return FrozenScript(source, filename, functions.entries)


def _dump_code(code: Code) -> Tuple:
    """Return the text of `code` and the values of its names. Embedded values are replaced by generated names."""
    scope = code.scope
    names = sorted(n.collect_referenced_names(code.node))
    values = {name: scope.lookup(name) for name in names if name in scope.variables or name in scope.functions}

    def name_embedded_values(node: n.Node) -> n.Node:
        is_embedded = (isinstance(node, n.Constant) and node.identity) or isinstance(node, n.Definition)
        if not is_embedded and not (isinstance(node, n.FunctionName) and not node.builtin):
            return n.map_children(node, name_embedded_values)
        values[name := f"_value{len(values)}"] = scope.evaluate(node)
        return n.Name(name)

    return Tuple([unparse(name_embedded_values(code.node)), Dictionary.from_fields(values)])


def _load_code(parts: Any) -> Code:
    text, values = parts
    names = SymbolTable(Namespace(), GlobalScope())
    names.frame.variables = dict.fromkeys(values.entries, Access.FREE)
    return parse_metacode(n.Source("<metacode>", text), names, values.entries)


codec.register("function", ScriptFunction, _dump_function, _load_function)
codec.register("script", FrozenScript, _dump_script, _load_script)
codec.register("code", Code, _dump_code, _load_code)
codec.register("adverb", AdverbFunction, lambda f: Tuple([f.function, f.letters]), lambda parts: AdverbFunction(*parts))
codec.register("composition", Composition, lambda f: Tuple([f.first, f.second]), lambda parts: Composition(*parts))
