"""Query planning: the plan nodes, plan construction with predicate and projection pushdown, and `explain`.

Planning evaluates expressions that depend on no row, such as variables and limits. It does not import `execute`.
"""
