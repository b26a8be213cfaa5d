"""Builds the nodes of SQL statements from their parse trees."""

from typing import TYPE_CHECKING, Any

from lark import Token, Tree

from jobdsl.lang import literals
from jobdsl.lang.precedence_parser import ExpressionParser
from jobdsl.lang.token_cursor import get_token_text, split_slots
from jobdsl.syntax import nodes as n
from jobdsl.syntax.errors import ParseError
from jobdsl.syntax.nodes import Node, Span
from jobdsl.syntax.tokens import JOINS

if TYPE_CHECKING:
    from jobdsl.lang.resolver import Resolver


class QueryBuilder:
    """Builds query nodes. Each `visit_<rule>` method takes the span and the children of that grammar rule."""

    def __init__(self, resolver: Resolver) -> None:
        self.resolver = resolver
        self.names = resolver.names
        self.make_parser = resolver.make_parser
        self.resolve_expression = resolver.resolve_expression

    def visit_select(self, span: Span, verb: Token, modifiers: Tree, *parts: Tree) -> Node:
        names_columns = verb.lower() == "select" or sum(part.data == "chain" for part in parts) > 1
        items = tuple(
            column
            for part in parts
            if part.data == "chain"
            for column in n.expand_select_item(self._parse_select_item(part, names_columns))
        )
        clauses = self._parse_clauses(n.Select, parts)
        for top in modifiers.find_data("top"):
            if "limit" in clauses:
                raise ParseError("A query may have 'top' or 'limit', not both.", self.resolver.get_span(top))
            clauses["limit"] = self._parse_top(top)
        modifier_tokens = [token for token in modifiers.children if isinstance(token, Token)]
        node = n.Select(
            items,
            clauses.pop("source", None),
            is_exec=verb.lower() == "exec",
            distinct=any(token.type == "DISTINCT" for token in modifier_tokens),
            hints=tuple(token.value for token in modifier_tokens if token.type == "HINT"),
            span=span,
            **clauses,
        )
        if parts[-1].data != "union":
            return node
        return _make_union(
            node, self.resolve_expression(parts[-1].children[1]), get_token_text(parts[-1]) == "union all", span
        )

    def visit_with_tables(self, span: Span, first: Tree, *rest: Tree) -> Node:
        chain = self.make_parser(first)
        name = chain.consume_name()
        columns = self._parse_column_names(chain.consume_tree()) if chain.peek_kind() == "parentheses" else ()
        chain.expect("as")
        if chain.peek_kind() != "parentheses":
            raise chain.make_syntax_error("a query in parentheses")
        table = ExpressionParser([chain.consume_tree()], self.resolver).parse_all()
        if rest:
            chain.expect_end()
        with self.names.declare_temporary_table(name):
            body = self.visit_with_tables(span, *rest) if rest else chain.parse_all()
        return n.With(name, columns, table, body, span=span)

    def visit_update(self, span: Span, table: Tree, *parts: Tree) -> Node:
        target = self._parse_target_table(table)
        assignments = tuple(
            self._parse_assignment(self.make_parser(part), target) for part in parts if part.data == "chain"
        )
        return n.Update(target, assignments, **self._parse_clauses(n.Update, parts), span=span)

    def visit_delete(self, span: Span, table: Tree | None, *parts: Tree) -> Node:
        clauses = self._parse_clauses(n.Delete, parts)
        if "source" not in clauses:
            raise ParseError("Missing 'from' clause: expected delete from table where ...", span)
        target = self._parse_target_table(table) if table else clauses.pop("source")
        self.names.check_mutable(target)
        return n.Delete(target, **clauses, span=span)

    def visit_insert(self, span: Span, head: Tree, *rows: Tree) -> Node:
        items = list(head.children)
        query = None if rows else ExpressionParser([items.pop()], self.resolver).parse_all()
        if not items:
            raise ParseError("Missing table name: expected insert into table values (...)", span)
        columns: tuple[str, ...] = ()
        last_items = ExpressionParser(items[-2:], self.resolver)
        if last_items.peek_kind(1) == "parentheses" and (
            last_items.peek_kind() != "NAME" or not self._is_function_name(last_items.peek_text())
        ):
            columns = self._parse_column_names(items.pop())
        table = ExpressionParser(items, self.resolver).parse_all()
        return n.Insert(table, columns, tuple(map(self._parse_row, rows)), query, span=span)

    def visit_create_table(self, span: Span, head: Tree, *parts: Tree) -> Node:
        chain = self.make_parser(head)
        database, name = self._parse_table_path(chain)
        if chain.peek_kind() != "parentheses":
            raise chain.make_syntax_error("columns in parentheses")
        slots = [ExpressionParser(slot, self.resolver) for slot in split_slots(chain.consume_tree())]
        chain.expect_end()
        columns = []
        for slot in slots:
            while slot.remaining_count:
                columns.append(self._parse_column_definition(slot))
        keys, options = self._parse_partitioning(parts)
        if database is None:
            self.names.declare_variable(name.text.strip('"'), name.span)
        return n.CreateTable(database, name, tuple(columns), tuple(key.parse_all() for key in keys), options, span=span)

    def visit_create_database(self, span: Span, path: Tree, *parts: Tree) -> Node:
        keys, options = self._parse_partitioning(parts)
        schemes = tuple(n.Keyword(key.consume_name().upper(), key.parse_all(), span=span) for key in keys)
        return n.CreateDatabase(self.resolve_expression(path), schemes, options, span=span)

    def visit_drop(self, span: Span, keyword: Token, head: Tree) -> Node:
        chain = self.make_parser(head)
        if "database" in keyword.value:
            path = chain.parse_all()
            action, exists = _make_call(span, "dropDatabase", path), _make_call(span, "existsDatabase", path)
        else:
            database, name = self._parse_table_path(chain)
            chain.expect_end()
            if database is None:
                return _make_call(span, "undef", name)
            action = _make_call(span, "dropTable", _make_call(span, "database", database), name)
            exists = _make_call(span, "existsTable", database, name)
        return n.If(exists, (action,), span=span) if "exists" in keyword.value else action

    def visit_alter(self, span: Span, head: Tree) -> Node:
        verb_indices = [
            index for index, item in enumerate(head.children) if str(item).lower() in ("add", "drop", "rename")
        ]
        if not verb_indices or not verb_indices[0]:
            raise ParseError("Expected alter table t add name TYPE, drop name, or rename old to new.", span)
        table = ExpressionParser(head.children[: verb_indices[0]], self.resolver).parse_all()
        chain = ExpressionParser(head.children[verb_indices[0] :], self.resolver)
        verb = chain.consume().lower()
        chain.accept("column")
        column = literals.make_string_literal(chain.consume_name(), span)
        if verb == "add":
            return _make_call(span, "addColumn", table, column, chain.parse_all())
        if verb == "rename":
            chain.expect("to")
            new_name = literals.make_string_literal(chain.consume_name(), span)
            chain.expect_end()
            return _make_call(span, "rename!", table, column, new_name)
        chain.expect_end()
        return _make_call(span, "dropColumns!", table, column)

    def visit_case(self, span: Span, subject: Tree | None, *branches: Any) -> Node:
        *whens, otherwise = branches
        tests = [self.resolve_expression(when.children[0]) for when in whens]
        if subject:
            compared = self.resolve_expression(subject)
            tests = [n.Binary("==", compared, test, span=test.span) for test in tests]
        results = tuple(self.resolve_expression(when.children[1]) for when in whens)
        return n.Case(tuple(tests), results, otherwise and self.resolve_expression(otherwise), span=span)

    def _parse_assignment(self, chain: ExpressionParser, target: Node) -> n.Keyword:
        """Parse `column = value`, where the column may be qualified by the name or alias of the table `target`."""
        qualifier = target.names[0] if isinstance(target, n.Alias) else target.span.text
        if chain.peek_text() == qualifier and chain.peek_text(1) == ".":
            chain.index += 2
        return chain.parse_keyword_argument()

    def _parse_column_names(self, parentheses: Tree) -> tuple[str, ...]:
        slots = split_slots(parentheses)
        if not all(slots):
            raise ParseError(
                "Empty entry in a column list: expected a column name.", self.resolver.get_span(parentheses)
            )
        return tuple(ExpressionParser(slot, self.resolver).consume_name() for slot in slots)

    def _parse_select_item(self, tree: Tree, names_columns: bool) -> Node:
        """Parse a select item. If the result `names_columns`, `name = expression` without `as` is an alias."""
        if tree.children == ["*"]:
            return n.Star(span=self.resolver.get_span(tree))
        chain = self.make_parser(tree)
        starts_with_alias = names_columns and chain.peek_kind() in ("NAME", "COLUMN") and chain.peek_text(1) == "="
        node = chain.parse_aliased(bare=True)
        chain.expect_end()
        if not starts_with_alias or isinstance(node, n.Alias):
            return node
        chain = self.make_parser(tree)
        name = chain.consume_name()
        chain.expect("=")
        return n.Alias(chain.parse_all(), (name,), span=node.span)

    def _parse_target_table(self, tree: Tree) -> Node:
        node = self._parse_table(tree)
        self.names.check_mutable(node)
        return node

    def _parse_table(self, tree: Tree) -> Node:
        node = self.make_parser(tree).parse_table()
        self.names.check_table(node.value if isinstance(node, n.Alias) else node)
        return node

    def _is_function_name(self, name: str) -> bool:
        return self.names.is_function(name) and not self.names.is_variable(name)

    def _parse_row(self, tree: Tree) -> n.TupleOf:
        chain = self.make_parser(tree)
        if chain.peek_kind() != "parentheses":
            raise chain.make_syntax_error("values in parentheses")
        row = n.TupleOf(chain.parse_elements(), span=self.resolver.get_span(tree))
        chain.expect_end()
        return row

    def _parse_clauses(self, node_type: type[n.Query], parts: tuple[Tree, ...]) -> dict[str, Any]:
        """Return the clauses in `parts`, keyed by the field names of `node_type`."""
        clauses: dict[str, Any] = {}
        for part in parts:
            if part.data in ("chain", "union"):
                continue
            keyword = "from" if part.data == "source" else get_token_text(part).lower()
            field = "source" if part.data == "source" else keyword.replace(" ", "_")
            if field in clauses or field not in node_type.__match_args__:
                raise ParseError(f"Unexpected '{keyword}' in this statement.", self.resolver.get_span(part))
            clauses[field] = (
                self._parse_from_clause(*part.children) if field == "source" else self._parse_clause(field, part)
            )
        return clauses

    def _parse_clause(self, field: str, clause: Tree) -> Any:
        span = self.resolver.get_span(clause)
        parts = clause.children[1:]
        if clause.data == "mapping":
            return True
        if clause.data == "sorting":
            return tuple(self._parse_ordering(*part.children) for part in parts)
        values = tuple(map(self.resolve_expression, parts))
        if field == "having":
            return n.make_conjunction(values)
        if field != "limit":
            return values
        if len(values) > 2:
            raise ParseError(f"Expected 'limit count' or 'limit skip, count', not {len(values)} values.", span)
        return n.Limit(*reversed(values), span=span)

    def _parse_ordering(self, key: Tree, direction: Token | None, nulls: Token | None) -> n.Ordering:
        ascending = direction is None or direction.value == "asc"
        nulls_first = None if nulls is None else nulls.value == "nulls first"
        return n.Ordering(self.resolve_expression(key), ascending, nulls_first, span=self.resolver.get_span(key))

    def _parse_top(self, top: Tree) -> n.Limit:
        bounds = [ExpressionParser([bound], self.resolver).parse_all() for bound in top.children[::2]]
        span = self.resolver.get_span(top)
        if len(bounds) == 1:
            return n.Limit(bounds[0], span=span)
        return n.Limit(n.Binary("-", bounds[1], bounds[0], span=span), bounds[0], span=span)

    def _parse_from_clause(self, first: Tree, *joins: Tree) -> Node:
        node = self._parse_table(first)
        for join in joins:
            _, table, condition = join.children
            kind, span = JOINS.get(get_token_text(join), "cross"), self.resolver.get_span(join)
            node = n.Join(
                kind,
                node,
                self._parse_table(table),
                self.resolve_expression(condition) if condition else None,
                span=span,
            )
        return node

    def _parse_table_path(self, chain: ExpressionParser) -> tuple[Node | None, Any]:
        """Parse `"dfs://db"."table"` or a table name from `chain`. Return the database, or None, and the name."""
        database = chain.parse_primary() if chain.peek_text(1) == "." else None
        if database is not None:
            chain.consume()
            if self.names.is_variable(chain.peek_text()):
                return database, chain.parse_primary()
        return database, literals.make_string_literal(chain.consume_name(), chain.peek_span(-1))

    def _parse_column_definition(self, chain: ExpressionParser) -> n.ColumnDefinition:
        start = chain.index
        name = chain.consume_name()
        type_name = chain.consume_name().upper()
        options: tuple[n.Keyword, ...] = ()
        while chain.peek_kind() in ("parentheses", "brackets"):
            text = chain.peek_span().text
            slots = split_slots(chain.consume_tree())
            if text.startswith("(") or not slots:
                type_name += "".join(text.split())
            else:
                options = tuple(
                    ExpressionParser(slot, self.resolver).parse_keyword_argument() for slot in slots if slot
                )
        return n.ColumnDefinition(name, type_name, options, span=chain.get_span_from(start))

    def _parse_partitioning(self, parts: tuple[Tree, ...]) -> tuple[list[ExpressionParser], tuple[n.Keyword, ...]]:
        chains = list(map(self.make_parser, parts))
        keys = [chain for chain in chains if chain.peek_text(1) != "="]
        return keys, tuple(chain.parse_keyword_argument() for chain in chains if chain.peek_text(1) == "=")


def _make_union(left: Node, right: Node, keep_duplicates: bool, span: Span) -> Node:
    """Return the union of `left` and `right`, rotated to be left-associative: the grammar parses from the right."""
    if isinstance(right, n.Union) and right.span.end == span.end:
        return n.Union(
            _make_union(left, right.left, keep_duplicates, span), right.right, right.keep_duplicates, span=span
        )
    return n.Union(left, right, keep_duplicates, span=span)


def _make_call(span: Span, function: str, *arguments: Node) -> Node:
    return n.Call(n.FunctionName(function, span=span), arguments, span=span)
