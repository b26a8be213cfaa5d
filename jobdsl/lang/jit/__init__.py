"""`@jit`: compiles a script function to machine code with Numba.

codegen.py translates the function to Python source that calls the operations in scalars.py and vectors.py,
dispatcher.py compiles and runs that source, and native_bridge.py and interpreter_bridge.py pass values between the two
sides. Machine code delegates every operation that it does not implement, and every error, to the interpreter, so both
have the same semantics.
"""
