"""The global scope: the modules, function views and shared tables that a script can use without defining them."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from lark import Tree

from jobdsl.errors import suggest_name
from jobdsl.lang import views
from jobdsl.lang.compiler import compile_function
from jobdsl.lang.linker import Declared, Link, Namespace
from jobdsl.lang.resolver import Resolver, parse_declaration
from jobdsl.lang.runtime import find_shared_table
from jobdsl.lang.symbol_table import GlobalScope, SymbolTable
from jobdsl.lang.token_cursor import get_token_text
from jobdsl.syntax.nodes import Source, Span
from jobdsl.syntax.parser import make_source, parse, read_script
from jobdsl.values.context import Context
from jobdsl.values.registry import get_builtin, load_topics

MAX_MODULE_NAME_BYTES = 200  # within the file name limit of file systems


@dataclass
class Module:
    """A module's file and functions. `stamp` is the file's modification time and size when it was loaded."""

    path: Path
    namespace: Namespace
    stamp: tuple[int, int] | None = None


class HomeGlobalScope(GlobalScope):
    """Resolves global names in a home, and caches the modules that it has loaded."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.modules: dict[Path, Module] = {}
        self.loaded_view_count = 0

    def is_shared(self, name: str) -> bool:
        return find_shared_table(name) is not None

    def find_view(self, name: str) -> Link | None:
        function = views.find_view(self.context.home, name)
        self.loaded_view_count += function is not None
        return Link(function) if function else None

    def find_module(self, name: str, referrer: Span) -> Namespace | None:
        is_valid_name = all(name.split("::")) and len(name.encode()) <= MAX_MODULE_NAME_BYTES
        paths = (
            directory.joinpath(*name.split("::")).with_suffix(".dos")
            for directory in self._list_search_directories(referrer)
        )
        path = next((path.resolve() for path in paths if is_valid_name and path.is_file()), None)
        if path is None:
            return _find_builtin_module(name)
        module = self.modules.setdefault(path, Module(path, Namespace(name)))
        self._reload_if_changed(module)
        return module.namespace

    def describe_missing_module(self, name: str, referrer: Span) -> str:
        directories = self._list_search_directories(referrer)
        module_names = [path.stem for directory in directories for path in directory.glob("*.dos")]
        hint = suggest_name(name, module_names) or " DolphinDB's plugins are not supported."
        return f"There is no module '{name}' in {' or '.join(map(str, directories))}.{hint}"

    def refresh(self) -> None:
        """Reload the modules whose files have changed."""
        for module in list(self.modules.values()):
            if module.path.is_file():
                self._reload_if_changed(module)

    def reload_modules(self) -> None:
        """Reload all modules, even those whose files have the same size and modification time."""
        for module in self.modules.values():
            module.stamp = None
        self.refresh()

    def _list_search_directories(self, referrer: Span) -> list[Path]:
        """Return the module search path for the script at `referrer`.

        The script's directory comes first. For a notebook cell, that is the working directory.
        """
        return list(
            dict.fromkeys([Path(referrer.source.filename or "<input>").absolute().parent, *self.context.modules])
        )

    def _reload_if_changed(self, module: Module) -> None:
        status = module.path.stat()
        if module.stamp == (stamp := (status.st_mtime_ns, status.st_size)):
            return
        module.stamp = stamp  # set before loading, because modules may use each other
        self.context.record_module(module.path)
        try:
            self._load_module(module.namespace, make_source(read_script(module.path), str(module.path)))
        except BaseException:
            module.stamp = None
            raise

    def _load_module(self, namespace: Namespace, source: Source) -> None:
        """Declare the functions of `source` in `namespace`.

        Each is compiled on its first reference, so an unsupported function does not break the others.
        """
        statements = parse(source).children
        definitions = {
            get_token_text(tree, 1): tree for tree in statements if tree.data == "definition" and tree.children[3]
        }
        in_use = [link for link in namespace.links.values() if link.is_defined]
        for name in namespace.links.keys() - definitions.keys():
            namespace.links.pop(name).define(Declared(name))
        for name, tree in definitions.items():
            link = namespace.links.setdefault(name, Link(Declared(name)))
            link.define(parse_declaration(tree))
            link.prepare = partial(self._compile_function, namespace, source, tree, link)
        names = SymbolTable(Namespace(), self)
        Resolver(source, names).declare_globals([tree for tree in statements if tree.data == "use"])
        namespace.used = names.used
        for link in in_use:
            link.ensure_compiled()

    def _compile_function(self, namespace: Namespace, source: Source, tree: Tree, link: Link) -> None:
        link.define(compile_function(Resolver(source, SymbolTable(namespace, self)).resolve_function(tree)))


def _find_builtin_module(name: str) -> Namespace | None:
    prefix = f"{name}::"
    links = {key.removeprefix(prefix): Link(get_builtin(key)) for key in load_topics() if key.startswith(prefix)}
    return Namespace(name, links) if links else None
