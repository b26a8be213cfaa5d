"""Memory access and interpreter callbacks for machine code. Importing this module imports Numba.

An operation takes `call`, which is the mailbox address and the call depth, and `site`, the index of its callback site.
For operands that it does not support, it calls back into the interpreter, which evaluates that site.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

from jobdsl.compute.jit import register_jitable
from jobdsl.lang.jit.layout import (
    CALLBACK,
    DEPTH,
    DOUBLE,
    FLOAT,
    OPERANDS,
    POLL,
    RECURSION_ERROR,
    SITE,
    STEPS,
    UNSET,
)

Integer = Any  # a 64-bit integer, as a Python or NumPy value
Tagged = tuple[int, Integer, float]
Call = tuple[int, int]

TAGGED, CALL = types.Tuple([types.int64, types.int64, types.float64]), types.UniTuple(types.int64, 2)
STEPS_BETWEEN_POLLS = 2**22
MAX_CALL_DEPTH = 4900  # approximately the interpreter's recursion limit

intrinsic: Any = extending.intrinsic  # callers omit the first parameter, which Numba's type hints do not express
outlined = extending.register_jitable(error_model="numpy")  # unlike `helper`, not inlined into its callers


@intrinsic
def load_element(_: Any, address: Any, index: Any, element_type: Any) -> Any:
    """Return the element at `index` of the array at `address`, whose NumPy type is `element_type`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        items = builder.inttoptr(args[0], context.get_data_type(element_type.dtype).as_pointer())
        return builder.load(builder.gep(items, [args[1]]))

    return element_type.dtype(types.int64, types.int64, element_type), emit


@intrinsic
def store_element(_: Any, address: Any, index: Any, value: Any) -> Any:
    """Write `value` at `index` of the array at `address`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[2], builder.gep(builder.inttoptr(args[0], args[2].type.as_pointer()), [args[1]]))
        return context.get_dummy_value()

    return types.none(types.int64, types.int64, value), emit


@intrinsic
def call_python(_: Any, address: Any) -> Any:
    """Call the Python object at `address`. Any exception, even an interrupt, unwinds all running machine code."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        python = context.get_python_api(builder)
        lock = python.gil_ensure()
        result = python.call_function_objargs(builder.inttoptr(args[0], python.pyobj), [])
        python.decref(result)
        python.gil_release(lock)
        with builder.if_then(cgutils.is_null(builder, result), likely=False):
            context.call_conv.return_exc(builder)
        return context.get_dummy_value()

    return types.none(types.int64), emit


@intrinsic
def is_unlikely(_: Any, flag: Any) -> Any:
    """Return `flag`, with a branch prediction hint that it is false, so that a loop need not wait for the test."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bit = ir.IntType(1)
        expect = cgutils.get_or_insert_function(builder.module, ir.FunctionType(bit, [bit, bit]), "llvm.expect.i1")
        return builder.call(expect, [args[0], bit(0)])

    return types.boolean(types.boolean), emit


@register_jitable
def is_float(tag: int) -> bool:
    """Return whether values with `tag` are stored in the float field."""
    return (tag == DOUBLE) | (tag == FLOAT)


@register_jitable
def write_operand(call: Call, index: int, x: Tagged) -> int:
    """Write `x` to the mailbox as operand number `index`."""
    store_element(call[0], OPERANDS + 2 * index, x[0])
    if is_float(x[0]):
        store_element(call[0], OPERANDS + 2 * index + 1, x[2])
    else:
        store_element(call[0], OPERANDS + 2 * index + 1, x[1])
    return index


@register_jitable
def read_operand(call: Call, index: int, tag: int) -> Tagged:
    """Read operand number `index`, whose type is `tag`, from the mailbox."""
    offset = OPERANDS + 2 * index + 1
    return (
        (tag, 0, load_element(call[0], offset, np.float64))
        if is_float(tag)
        else (tag, load_element(call[0], offset, np.int64), 0.0)
    )


@outlined
def evaluate_site(call: Call, site: int) -> Tagged:
    """Return the interpreter's result for `site`, whose operands are already in the mailbox."""
    store_element(call[0], SITE, site)
    store_element(call[0], DEPTH, call[1])
    call_python(load_element(call[0], CALLBACK, np.int64))
    return read_operand(call, 0, load_element(call[0], OPERANDS, np.int64))


@outlined
def call_interpreter(call: Call, site: int, a: Tagged, b: Tagged, c: Tagged) -> Tagged:
    """Return the interpreter's result for `site` with operands `a`, `b` and `c`. Unused operands are ignored."""
    write_operand(call, 0, a)
    write_operand(call, 1, b)
    write_operand(call, 2, c)
    return evaluate_site(call, site)


@register_jitable
def set_tag(tag: int, x: Tagged) -> Tagged:
    """Return `x` with a statically known `tag`, so that the compiler can eliminate tests on it."""
    return tag, x[1], x[2]


@register_jitable
def retain_value(call: Call, site: int, x: Tagged) -> Tagged:
    """Return `x`, retained by `site` if it is boxed, since the site that produced it keeps only its latest result."""
    return set_tag(x[0], call_interpreter(call, site, x, x, x)) if x[0] >= UNSET else x


@register_jitable
def check_assigned(call: Call, site: int, x: Tagged) -> Tagged:
    """Return the variable's value `x`. If the variable is unassigned, `site` raises the error."""
    if x[0] == UNSET:
        evaluate_site(call, site)
    return x


@register_jitable
def count_step(call: Call, steps: int) -> int:
    """Return `steps` plus one. Periodically call the interpreter so that it handles signals, and return 0."""
    if steps < STEPS_BETWEEN_POLLS:
        return steps + 1
    evaluate_site(call, POLL)
    return 0


@register_jitable
def enter_call(call: Call) -> Call:
    """Return the `call` tuple for a callee. Raise an error if the depth exceeds `MAX_CALL_DEPTH`."""
    if call[1] > MAX_CALL_DEPTH:
        evaluate_site(call, RECURSION_ERROR)
    return call[0], call[1] + 1


@register_jitable
def finish_call(call: Call, steps: int, result: Tagged) -> Tagged:
    """Return `result`, after adding `steps` to the shared counter so that short loops and calls also poll."""
    store_element(call[0], STEPS, count_step(call, load_element(call[0], STEPS, np.int64) + steps))
    return result
