"""Map-reduce over partitions, plugins, and the cluster functions that apply to a single node."""

import functools
import re

from jobdsl.errors import Error
from jobdsl.library.storage.sources import as_data_sources
from jobdsl.storage.tables.database import Database, list_database_names
from jobdsl.values import (
    STRING,
    Dictionary,
    Function,
    Matrix,
    Table,
    Tuple,
    Value,
    Vector,
    as_column,
    is_scalar,
    parse_temporal,
)
from jobdsl.values.context import get_context
from jobdsl.values.registry import builtin, load_topics
from jobdsl.values.threads import map_parallel

NODE = "local"
_SINGLE_NODE_TYPE = 3
_ONLINE_STATE = 1
_PLUGINS = ("httpClient", "mysql", "odbc", "parquet", "zip")


@builtin
def mr(
    ds: Value,
    map_func: Function,
    reduce_func: Function | None = None,
    final_func: Function | None = None,
    parallel: bool = True,
) -> Value:
    """Apply mapFunc to each data source in ds, combine the results in order with reduceFunc, and apply finalFunc."""
    results = map_parallel(lambda source: map_func(source.load()), as_data_sources(ds), use_threads=parallel)
    combined = functools.reduce(reduce_func, results) if reduce_func and results else Tuple(results)
    return final_func(combined) if final_func else combined


def _resolve_plugin(name_or_path: str) -> str:
    requested = re.sub(r"^plugin|\.txt$", "", re.split(r"[/\\]", name_or_path)[-1].lower())
    for plugin in _PLUGINS:
        if requested == plugin.lower():
            return plugin
    raise Error(f"The plugin '{name_or_path}' is not supported. Only {', '.join(_PLUGINS)} are built in.")


@builtin
def install_plugin(plugin_name: str, plugin_version: str = "", plugin_server_addr: str = "") -> str:
    """Return a path for `loadPlugin`. The plugin pluginName must be built in, and nothing is downloaded."""
    plugin = _resolve_plugin(plugin_name)
    return f"plugins/{plugin}/Plugin{plugin}.txt"


@builtin
def load_plugin(meta_file: str) -> Vector:
    """Return the function names of the plugin metaFile: httpClient, mysql, odbc, parquet or zip.

    These are built in, so nothing is loaded.
    """
    prefix = f"{_resolve_plugin(meta_file)}::"
    return Vector.from_items(STRING, [name for name in load_topics() if name.startswith(prefix)])


@builtin("getNodeAlias", "getControllerAlias")
def get_node_alias() -> str:
    """Return the name of the only node."""
    return NODE


@builtin
def get_node_type() -> int:
    """Return 3, which means a single node."""
    return _SINGLE_NODE_TYPE


@builtin
def is_node_initialized() -> bool:
    """Return true, since a node that runs a script has started."""
    return True


@builtin
def is_client_auth() -> bool:
    """Return whether this session had to log in before it ran anything, as a client of `jobdsl listen` does."""
    return get_context().client_address is not None


@builtin
def get_cluster_perf(include_master: bool = False) -> Table:
    """Return a table with the name, mode and state of the only node.

    It has no performance counters, and includeMaster is ignored.
    """
    fields: dict[str, Value] = {"name": NODE, "mode": _SINGLE_NODE_TYPE, "state": _ONLINE_STATE}
    return Table.from_columns({name: as_column(value, 1) for name, value in fields.items()})


@builtin("license")
def get_license() -> Dictionary:
    """Return a dictionary with jobdsl's licence. It never expires, so its expiration is 9999.12.31."""
    return Dictionary.from_fields({"authorization": "Apache-2.0", "expiration": parse_temporal("9999.12.31")})


@builtin("getClusterDFSTables")
def get_cluster_tables(include_sys_table: bool = True) -> Vector:
    """Return the full names of all stored tables, such as dfs://market/bars.

    There are no system tables, so includeSysTable is ignored.
    """
    return Vector.from_items(
        STRING,
        [f"{name}/{table}" for name in list_database_names() for table in Database.open(name).list_table_names()],
    )


@builtin
def get_all_catalogs() -> Vector:
    """Return an empty vector, since catalogs cannot be created."""
    return Vector.full(STRING, 0)


@builtin
def pnode_run(function: Function, nodes: list[str] | None = None, add_node_alias: bool = True) -> Value:
    """Call function on the only node, and return its result in the form that a cluster would."""
    if unknown := [name for name in nodes or () if name != NODE]:
        raise Error(f"There is no node '{unknown[0]}'. The only one is '{NODE}'.")
    result = function()
    if result is None:
        return None
    if isinstance(result, Vector):
        return Matrix.from_columns([result], col_labels=Vector.from_items(STRING, [NODE]))
    if is_scalar(result):
        result = Table.from_columns({"value": as_column(result, 1)})
    elif isinstance(result, Dictionary) and result.keys().type.is_text and all(map(is_scalar, result.values())):
        result = Table(result.keys().data, (as_column(value, 1) for value in result.values()))
    if not isinstance(result, Table):
        return Dictionary.from_fields({NODE: result})
    if not add_node_alias or result.find_column_index("node") is not None:
        return result
    return Table(["node", *result.names], [as_column(NODE, len(result)), *result.columns])


def _do_nothing() -> None:
    return None


for _name in ("clearAllCache", "flushOLAPCache", "flushTSDBCache"):
    builtin(_name, help="Do nothing, because every write is on disk when it returns.")(_do_nothing)
