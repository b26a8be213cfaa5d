"""All syntax tree nodes in one namespace. Node equality is structural and ignores source locations."""

# ruff: noqa: F403
from jobdsl.syntax.nodes.base import *
from jobdsl.syntax.nodes.expressions import *
from jobdsl.syntax.nodes.queries import *
from jobdsl.syntax.nodes.statements import *
