"""The symbol table: resolves the names in a script, and reports unknown or misused ones."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum

from jobdsl.errors import Error, suggest_name
from jobdsl.lang import literals
from jobdsl.lang.dolphindb_functions import DOLPHINDB_FUNCTIONS, RESERVED
from jobdsl.lang.linker import Declared, Link, Namespace, Unsupported
from jobdsl.syntax import nodes as n
from jobdsl.syntax.errors import ScriptError
from jobdsl.syntax.nodes import Node, Span
from jobdsl.values import CONSTANTS, DEFAULT, Function, Handle, Partial
from jobdsl.values.registry import Builtin, find_builtin, load_builtins, load_topics
from jobdsl.values.types import OPTIONS

# Built-ins that can define names at run time, which static resolution cannot see.
NAME_DEFINING_BUILTINS = {"run", "runScript", "share", "loadModule"}
TABLE_MUTATORS = {"append!", "push!", "upsert!", "update!", "erase!"}
UNSUPPORTED_SQL = {
    "partition": "Test the partitioning column instead.",
    "sample": "Test the partitioning column instead.",
}


class Access(Enum):
    """The mutability of a variable. Each value is the error message for an illegal modification."""

    FREE = ""
    PARAMETER = "The parameter '{0}' is read-only. To change it, declare it as 'mutable {0}', or copy it first."
    CONSTANT = "'{0}' is a constant, and cannot be changed."
    CAPTURED = "'{0}' belongs to the function around this one, and cannot be assigned to here."


@dataclass
class Frame:
    """The top level of a script, or the body of a function."""

    variables: dict[str, Access]
    enclosing: Frame | None = None
    captures: list[str] = field(default_factory=list)
    references: dict[str, Link] = field(default_factory=dict)
    tables: list[n.Name] = field(default_factory=list)
    in_loop: bool = False
    in_query: bool = False
    in_metacode: bool = False

    def is_visible(self, name: str) -> bool:
        return name in self.variables or (self.enclosing is not None and self.enclosing.is_visible(name))

    def capture(self, name: str) -> None:
        if name not in self.variables and self.enclosing is not None:
            self.enclosing.capture(name)
            self.variables[name] = Access.CAPTURED
            self.captures.append(name)


class GlobalScope:
    """Resolves names defined outside a script: modules, function views and shared tables.

    This base class has no modules or views.
    """

    def find_module(self, name: str, referrer: Span) -> Namespace | None:
        return None

    def describe_missing_module(self, name: str, referrer: Span) -> str:
        return f"There is no module '{name}'."

    def find_view(self, name: str) -> Link | None:
        return None

    def is_shared(self, name: str) -> bool:
        """Return True: a stored function's names were checked when stored, so any other `name` is a shared table."""
        return True


class SymbolTable:
    """Resolves names without modifying `namespace`. A script's declarations collect in `declared` and `used`."""

    def __init__(self, namespace: Namespace, global_scope: GlobalScope, *, lenient: bool = False) -> None:
        self.namespace = namespace
        self.global_scope = global_scope
        self.lenient = lenient
        self.module = namespace.module
        self.frames = [Frame({})]
        self.declared: dict[str, tuple[Link, Declared]] = {}
        self.used = dict(namespace.used)
        self.shared: set[str] = set()
        self.inaccessible_variables: Collection[str] = ()
        self.is_inside_try = False  # if so, an unsupported function fails only when it is called
        self.is_strict = False  # whether to report an unsupported function even inside `try`
        self.may_define_names = self.allows_unknown_names = False

    @property
    def frame(self) -> Frame:
        return self.frames[-1]

    @property
    def in_query(self) -> bool:
        return self.frames[-1].in_query

    @property
    def in_function(self) -> bool:
        return len(self.frames) > 1

    def report_error(self, message: str, span: Span) -> None:
        if not self.lenient:
            raise ScriptError(message, span)

    @contextmanager
    def enter_query(self, *, metacode: bool = False) -> Iterator[None]:
        frame = self.frame
        previous = frame.in_query, frame.in_metacode
        frame.in_query = True
        frame.in_metacode = metacode or frame.in_metacode
        yield
        frame.in_query, frame.in_metacode = previous

    @contextmanager
    def enter_try(self) -> Iterator[None]:
        previous = self.is_inside_try
        self.is_inside_try = True
        yield
        self.is_inside_try = previous

    @contextmanager
    def declare_temporary_table(self, name: str) -> Iterator[None]:
        """Declare the common table expression `name` within the block. Like a shared table, it is not a variable."""
        added = {name} - self.shared
        self.shared |= added
        yield
        self.shared -= added

    @contextmanager
    def enter_function(self, parameters: Sequence[n.Parameter]) -> Iterator[Frame]:
        outer = self.frame
        frame = Frame({}, outer if self.in_function else None)
        for position, parameter in enumerate(parameters):
            self.check_identifier(parameter.name, parameter.span)
            if parameter.name in frame.variables:
                self.report_error(f"There are two parameters named '{parameter.name}'.", parameter.span)
            if position and parameters[position - 1].default and not parameter.default:
                self.report_error(
                    f"Parameters with defaults must come last, but '{parameter.name}' has none.", parameter.span
                )
            frame.variables[parameter.name] = Access.FREE if parameter.mutable else Access.PARAMETER
        self.frames.append(frame)
        yield frame
        self.frames.pop()
        outer.references |= frame.references
        outer.tables += frame.tables

    # Declarations

    def declare_variable(
        self, name: str, span: Span, access: Access = Access.FREE, *, over_constant: bool = False
    ) -> None:
        self.check_identifier(name, span)
        if name in CONSTANTS and name not in OPTIONS and not (over_constant or self.is_variable(name)):
            self.report_error(f"'{name}' is a reserved name, and cannot be assigned to.", span)
        previous_access = self.frame.variables.get(name, Access.FREE)
        if previous_access not in (Access.FREE, access):
            self.report_error(previous_access.value.format(name), span)
        self.frame.variables[name] = access

    def check_identifier(self, name: str, span: Span) -> None:
        reserved = name in literals.KEYWORD_LITERALS or name in ("None", "True", "False")
        if reserved or name.startswith("__") or not name.isidentifier():
            self.report_error(f"'{name}' cannot be the name of a variable.", span)

    def declare_function(self, function: Declared, span: Span) -> None:
        name = function.name
        if not self.module and name in RESERVED:
            self.report_error(f"'{name}' is a built-in function. Choose another name.", span)
        self.declared[name] = (self._find_local_link(name) or Link(function)), function

    def use_module(self, name: str, span: Span) -> None:
        if self.lenient:
            return
        if module := self.global_scope.find_module(name, span):
            self.used[name] = module
        else:
            self.report_error(self.global_scope.describe_missing_module(name, span), span)

    # Lookups

    def is_variable(self, name: str) -> bool:
        return self.frame.is_visible(name)

    def is_literal(self, name: str) -> bool:
        return name in literals.KEYWORD_LITERALS or (
            name in CONSTANTS and not self.in_query and not self.is_variable(name)
        )

    def is_function(self, name: str) -> bool:
        """Return whether `name` is a function that no variable shadows."""
        return not self.is_variable(name) and (self._find_function(name) is not None or name in DOLPHINDB_FUNCTIONS)

    def requires_two_arguments(self, name: str) -> bool:
        function = None if self.is_variable(name) else self._find_function(name)
        return function is not None and function.arity >= 2

    def is_method(self, name: str) -> bool:
        return not self.is_variable(name) and self._find_function(name) is None and name in _list_method_names(Handle)

    def has_parameter(self, callee: Node, name: str) -> bool:
        function = self._get_callee_function(callee)
        return function is not None and name.lower() in (parameter.name.lower() for parameter in function.parameters)

    def is_higher_order(self, callee: Node) -> bool:
        function = self._get_callee_function(callee)
        return isinstance(function, Builtin) and [parameter.name for parameter in function.parameters[:1]] == ["func"]

    def resolve_function_argument(self, node: Node) -> Node:
        """Resolve `node` where a query requires a function, so that it cannot refer to a column of the same name."""
        if not isinstance(node, n.Name) or not (function := self._resolve_function(node.name, node.span)):
            return node
        return n.Shadowed(node, function, span=node.span) if self.is_variable(node.name) else function

    def _find_function(self, name: str) -> Function | None:
        links = self._find_links(name)
        return self._get_declaration(name, links[0]) if links else find_builtin(name.removeprefix("::"))

    def _find_local_link(self, name: str) -> Link | None:
        return self.declared[name][0] if name in self.declared else self.namespace.links.get(name)

    def _find_links(self, name: str, span: Span = n.EMPTY_SPAN) -> list[Link]:
        """Return the links of the script functions that `name` may refer to, from the innermost scope that has any."""
        module, _, unqualified_name = name.rpartition("::")
        if link := self._find_local_link(unqualified_name if module and module == self.module else name):
            return [link]
        if name.startswith("::"):
            session_link = None if self.module or find_builtin(name[2:]) else self._find_local_link(name[2:])
            return [session_link] if session_link else []
        if not module:
            namespaces = list(self.used.values())
        elif module in self.used:
            namespaces = [self.used[module]]
        else:
            module_namespace = (
                None if find_builtin(name) or self.lenient else self.global_scope.find_module(module, span)
            )
            namespaces = [module_namespace] if module_namespace else []
        links = [
            module_namespace.links[unqualified_name]
            for module_namespace in namespaces
            if unqualified_name in module_namespace.links
        ]
        view = None if links or name in RESERVED else self.global_scope.find_view(name)
        return [view] if view else links

    def _get_declaration(self, name: str, link: Link) -> Function:
        return self.declared[name][1] if name in self.declared else link.function

    def _get_callee_function(self, callee: Node) -> Function | None:
        if not isinstance(callee, n.FunctionName):
            return None
        return find_builtin(callee.name) if callee.builtin else self._get_declaration(callee.name, callee.link)

    # References

    def resolve_constant(self, lexemes: list[str], span: Span) -> Node:
        try:
            return literals.parse_constant(lexemes, span)
        except Error as error:
            self.report_error(str(error), span)
            return n.Constant(span.text, None, span=span)

    def resolve_name(self, name: str, span: Span) -> Node:
        if self.is_variable(name) or (self.in_query and "::" not in name):
            return self.resolve_variable(name, span)
        if function := self._resolve_function(name, span):
            return function
        if name in self.shared or self.global_scope.is_shared(name):
            return n.SharedName(name, span=span)
        if function := self._defer_unsupported_function(name, span):
            return function
        self._report_unknown_name(name, span, "name", [*self.frame.variables, *literals.KEYWORD_LITERALS, *CONSTANTS])
        return n.Name(name, span=span)

    def resolve_variable(self, name: str, span: Span) -> n.Name:
        """Resolve `name` as a variable or, in a query, as a name that is looked up at run time."""
        if self.is_variable(name):
            self.frame.capture(name)
        elif not self.in_query:
            self.report_error("A quoted column name belongs in a query or in metacode.", span)
        elif len(self._find_links(name)) == 1:
            self._resolve_function(name, span)
        return n.Name(name, span=span)

    def resolve_macro(self, text: str, span: Span) -> n.Macro:
        name = text[1:].lstrip("$")
        if not (self.in_query and self.is_variable(name)):
            self.report_error(
                f"{text} belongs in metacode, where a variable '{name}' must hold the column's name.", span
            )
        self.resolve_variable(name, span)
        return n.Macro(name, many=text.startswith("_$$"), span=span)

    def resolve_callee(self, name: str, span: Span, *, hidden: bool = False) -> Node:
        """Resolve `name` as the target of a call. If `hidden` is true, a variable cannot shadow the function."""
        function = self._resolve_function(name, span)
        if self.is_variable(name) and not (function and (hidden or self.in_query)):
            variable = self.resolve_variable(name, span)
            return n.Shadowed(variable, function, span=span) if function else variable
        function = function or self._defer_unsupported_function(name, span)
        if function is None:
            self._report_unknown_name(name, span, "function", [*self.frame.variables, *_list_method_names(Handle)])
        return function or n.FunctionName(name, span=span)

    def _defer_unsupported_function(self, name: str, span: Span) -> n.FunctionName | None:
        """Return a function that raises when called, if `name` is unsupported and a `catch` can handle that."""
        name = name.removeprefix("::")
        if self.is_inside_try and not self.is_strict and name in DOLPHINDB_FUNCTIONS:
            return n.FunctionName(name, False, Link(Unsupported(name)), span=span)
        return None

    def _resolve_function(self, name: str, span: Span) -> n.FunctionName | None:
        links = self._find_links(name, span)
        if len(links) > 1:
            choices = " or ".join(
                f"{module}::{name}" for module, module_namespace in self.used.items() if name in module_namespace.links
            )
            self.report_error(f"'{name}' is in more than one module. Write {choices}.", span)
        if links:
            links[0].ensure_compiled()
            self.frame.references[name] = links[0]
            return n.FunctionName(name, False, links[0], span=span)
        name = name.removeprefix("::")
        self.may_define_names |= name in NAME_DEFINING_BUILTINS
        return n.FunctionName(name, span=span) if find_builtin(name) else None

    def _report_unknown_name(self, name: str, span: Span, category: str, other_names: Iterable[str]) -> None:
        if self.lenient or self.allows_unknown_names:
            return
        module = name.rpartition("::")[0]
        if self.in_function and name in self.frames[0].variables:
            message = f"A function cannot see the top-level variable '{name}'. Pass it as an argument."
        elif name.lower() in UNSUPPORTED_SQL:
            message = f"SQL's '{name}' is not supported. {UNSUPPORTED_SQL[name.lower()]}"
        elif name in self.inaccessible_variables:
            message = (
                f"A job cannot see the session's variable '{name}'. Set it in the job, or share it if it is a table."
            )
        elif (category != "table" and name.removeprefix("::") in DOLPHINDB_FUNCTIONS) or name.startswith("DECIMAL"):
            message = f"DolphinDB's '{name}' is not supported."
        elif module and not self.global_scope.find_module(module, span):
            message = self.global_scope.describe_missing_module(module, span)
        else:
            namespaces = [self.namespace, *self.used.values()]
            functions = [
                *load_topics(),
                *self.declared,
                *(name for module_namespace in namespaces for name in module_namespace.links),
            ]
            functions += [
                f"{module}::{name}" for module, module_namespace in self.used.items() for name in module_namespace.links
            ]
            hint = " If run or share makes it, put 'go' on a line between them." if self.may_define_names else ""
            message = f"Unknown {category} '{name}'.{suggest_name(name, {*functions, *other_names} - {name}) or hint}"
        self.report_error(message, span)

    # Checks

    def check_table(self, node: Node) -> None:
        """Report an error if `node` names an unknown table.

        A table in a function may be shared later, so it is only recorded, and is checked when the function is stored.
        """
        if not isinstance(node, n.Name) or self.is_variable(node.name) or node.name in self.shared:
            return
        if self.frame.in_metacode or self.may_define_names or self.lenient:
            return
        if self.in_function and node.name not in self.frames[0].variables:
            self.frame.tables.append(node)
        elif not self.global_scope.is_shared(node.name):
            self._report_unknown_name(node.name, node.span, "table", self.frame.variables)

    def check_mutable(self, node: Node, *, rebinding: bool = False, rows: bool = True) -> None:
        """Report an error if `node` is a read-only variable.

        If `rows` is true, a parameter is checked at run time instead, because the rows of a stored table may change.
        """
        access = self.frame.variables.get(node.name, Access.FREE) if isinstance(node, n.Name) else Access.FREE
        if rows and access is Access.PARAMETER:
            return
        if isinstance(node, n.Name) and access is not Access.FREE and (rebinding or access is not Access.CAPTURED):
            self.report_error(access.value.format(node.name), node.span)

    def check_arguments(self, node: n.Call | n.Partial) -> None:
        function = self._get_callee_function(node.function)
        if function is None or any(isinstance(argument, n.Macro) for argument in node.arguments):
            return
        match function.name, node.arguments:
            case "float" | "double", [n.Constant(_, str(text))] if text.lower().lstrip("+-") in ("inf", "infinity"):
                self.report_error(
                    "There are no infinities. For a number beyond all others, write 1e308 or -1e308.", node.span
                )
        # Bind the index of each argument in place of its value.
        argument_nodes = [*node.arguments, *(keyword.value for keyword in node.keywords)]
        arguments = [
            DEFAULT if isinstance(argument, n.Omitted) else index for index, argument in enumerate(node.arguments)
        ]
        keywords = {keyword.name: index for index, keyword in enumerate(node.keywords, len(arguments))}
        try:
            if len(keywords) < len(node.keywords):
                raise Error(
                    f"A keyword argument is repeated in ({', '.join(keyword.name for keyword in node.keywords)})."
                )
            if isinstance(node, n.Partial):
                Partial(function, arguments, keywords)
                return
            function.bind(arguments, keywords)
            # DolphinDB's own scripts pass read-only tables to tableInsert and others whose names lack the "!".
            if not self.in_query and (function.name.endswith("!") or not isinstance(function, Builtin)):
                for parameter, index in zip(
                    function.parameters, function.merge_arguments(arguments, keywords), strict=False
                ):
                    if parameter.mutable and isinstance(index, int):
                        self.check_mutable(argument_nodes[index], rows=bool(get_modified_table(node)))
        except ScriptError:
            raise
        except Error as error:
            self.report_error(str(error), node.span)


def get_modified_table(node: Node) -> str:
    """Return the variable that `node` modifies, if the operation is valid on a stored table, or an empty string."""
    match node:
        case n.Call(n.FunctionName(name, True), [n.Name(table), rows, *_]) if name in TABLE_MUTATORS:
            return "" if name in ("append!", "push!") and isinstance(rows, n.Constant | n.VectorOf) else table
        case n.Update(n.Name(table) | n.Alias(n.Name(table))) | n.Delete(n.Name(table) | n.Alias(n.Name(table))):
            return table
    return ""


def _list_method_names(handle_class: type[Handle]) -> set[str]:
    load_builtins()
    return set(handle_class.methods).union(*map(_list_method_names, handle_class.__subclasses__()))
