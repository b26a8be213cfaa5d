"""Converts a syntax tree back to script text, to display metacode and to name columns."""

from collections.abc import Iterable

from jobdsl.syntax import nodes as n
from jobdsl.syntax.nodes import OPERATOR_LEVELS, PAIR_LEVEL, UNARY_LEVEL, Node

POSTFIX_LEVEL = 20


def unparse(node: Node, level: int = 0) -> str:
    """Return the script text of `node`, parenthesized if its precedence is lower than `level`."""
    node = vars(node).get("stands_for", node)  # a placeholder for a column that the query plan has computed
    text, node_level = _format_operation(node) or (_format_primary(node), POSTFIX_LEVEL)
    return f"({text})" if node_level < level else text


def _format_operation(node: Node) -> tuple[str, int] | None:
    match node:
        case n.Binary(operator, left, right):
            level = OPERATOR_LEVELS[operator]
            # A comparison on the left needs parentheses, or the two would parse as a chained comparison.
            left_level = level + 1 if level == n.COMPARISON_LEVEL else level
            return f"{unparse(left, left_level)} {operator} {unparse(right, level + 1)}", level
        case n.Pair(low, high):
            return f"{unparse(low, PAIR_LEVEL)} : {unparse(high, PAIR_LEVEL + 1)}", PAIR_LEVEL
        case n.Unary(operator, operand):
            return operator + unparse(operand, UNARY_LEVEL), UNARY_LEVEL
        case n.Conditional(test, then, otherwise):
            return f"{unparse(test, POSTFIX_LEVEL)} ? {unparse(then, PAIR_LEVEL + 1)} : {unparse(otherwise)}", 0
        case n.Alias(value, names):
            return f"{unparse(value)} as {_quote_name(names[0]) if len(names) == 1 else '`' + '`'.join(names)}", 0
        case n.Definition():
            return node.span.text, 0
        case n.Query():
            return _format_query(node), 0
    return None


def _format_primary(node: Node) -> str:
    match node:
        case n.Constant(text):
            return text
        case n.Name(name):
            return _quote_name(name)
        case n.FunctionName(name) | n.SharedName(name) | n.Shadowed(n.Name(name)):
            return name
        case n.Macro(name, is_multiple):
            return f"_$${name}" if is_multiple else f"_${name}"
        case n.Star(table):
            return f"{table}.*" if table else "*"
        case n.Omitted():
            return ""
        case n.Keyword(name, value):
            return f"{name}={unparse(value)}"
        case n.Call(function, arguments, keywords):
            return f"{unparse(function, POSTFIX_LEVEL)}({_format_list([*arguments, *keywords], ', ')})"
        case n.Partial(function, arguments, keywords):
            return f"{unparse(function, POSTFIX_LEVEL)}{{{_format_list([*arguments, *keywords], ', ')}}}"
        case n.MethodCall(target, name, arguments, keywords):
            return f"{unparse(target, POSTFIX_LEVEL)}.{name}({_format_list([*arguments, *keywords], ', ')})"
        case n.Adverb(function, letters):
            return f"{unparse(function, POSTFIX_LEVEL)}:{letters}"
        case n.Attribute(target, name):
            return f"{unparse(target, POSTFIX_LEVEL)}.{_quote_name(name)}"
        case n.Index(target, indices):
            return f"{unparse(target, POSTFIX_LEVEL)}[{_format_list(indices)}]"
        case n.VectorOf(items):
            return f"[{_format_list(items)}]"
        case n.TupleOf(items):
            return f"({_format_list(items)})"
        case n.DictOf(keys, values):
            return "{" + ",".join(f"{unparse(k)}:{unparse(v)}" for k, v in zip(keys, values, strict=True)) + "}"
        case n.Metacode(body):
            return f"< {unparse(body)} >"
        case n.Case(tests, results, otherwise):
            branches = "".join(f" when {unparse(t)} then {unparse(r)}" for t, r in zip(tests, results, strict=True))
            return f"case{branches}{_format_clause('else', otherwise)} end"
        case n.Ordering(key, ascending, nulls_first):
            nulls = {None: "", True: " nulls first", False: " nulls last"}[nulls_first]
            return f"{unparse(key)} {'asc' if ascending else 'desc'}{nulls}"
        case n.Over(call, keys, orderings, unit, low, high):
            frame = (
                f" {unit} between {_format_frame_bound(low, 'preceding')} and {_format_frame_bound(high, 'following')}"
                if unit
                else ""
            )
            clauses = _format_clause("partition by", *keys) + _format_clause("order by", *orderings) + frame
            return f"{unparse(call)} over ({clauses.lstrip()})"
        case n.Join(kind, left, right, condition):
            return f"{unparse(left)} {kind} join {unparse(right)}{_format_clause('on', condition)}"
    return node.span.text


def _format_frame_bound(offset: Node | None, unbounded_direction: str) -> str:
    match offset:
        case None:
            return f"unbounded {unbounded_direction}"
        case n.Constant("0"):
            return "current row"
        case n.Unary("-", distance):
            return f"{unparse(distance)} preceding"
    return f"{unparse(offset)} following"


def _format_query(node: n.Query) -> str:
    match node:
        case n.Select():
            keywords = ["exec" if node.is_exec else "select", *(f"[{hint}]" for hint in node.hints)]
            if node.distinct:
                keywords.append("distinct")
            limit = [part for part in (node.limit.skip, node.limit.count) if part] if node.limit else []
            if len(limit) == 1 and isinstance(limit[0], n.Constant) and limit[0].text.isdigit():
                keywords.append(f"top {unparse(limit.pop())}")
            return (
                " ".join([*keywords, _format_list(node.items)])
                + _format_from_where(node)
                + _format_clause("group by", *node.group_by)
                + _format_clause("cgroup by", *node.cgroup_by)
                + _format_clause("pivot by", *node.pivot_by)
                + _format_context_by(node)
                + _format_clause("order by", *node.order_by)
                + _format_clause("limit", *limit)
                + _format_map_clause(node)
            )
        case n.Update():
            clauses = _format_from_where(node) + _format_context_by(node) + _format_map_clause(node)
            return f"update {unparse(node.table)} set {_format_list(node.assignments)}{clauses}"
        case n.Delete():
            keyword = "delete" if node.source else "delete from"
            return f"{keyword} {unparse(node.table)}{_format_from_where(node)}{_format_map_clause(node)}"
        case n.With(name, columns, table, body):
            column_list = f"({','.join(map(_quote_name, columns))})" if columns else ""
            return f"with {name}{column_list} as ({unparse(table)}) {unparse(body)}"
        case n.Union(left, right, keep_duplicates):
            keyword = "union all" if keep_duplicates else "union"
            return f"{unparse(left, 1)} {keyword} {unparse(right, 1)}"
    return node.span.text


def _format_map_clause(node: n.Select | n.Update | n.Delete) -> str:
    return " map" if node.map else ""


def _format_from_where(node: n.Select | n.Update | n.Delete) -> str:
    source = (
        f" from ({unparse(node.source)})" if isinstance(node.source, n.Query) else _format_clause("from", node.source)
    )
    return source + _format_clause("where", *node.where)


def _format_context_by(node: n.Select | n.Update) -> str:
    return (
        _format_clause("context by", *node.context_by)
        + _format_clause("csort", *node.csort)
        + _format_clause("having", node.having)
    )


def _format_clause(keyword: str, *parts: Node | None) -> str:
    text = _format_list(part for part in parts if part)
    return f" {keyword} {text}" if text else ""


def _format_list(items: Iterable[Node], separator: str = ",") -> str:
    return separator.join(map(unparse, items))


def _quote_name(name: str) -> str:
    return name if name.isidentifier() else f'_"{name}"'
