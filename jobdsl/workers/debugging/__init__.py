"""Repeats a run in the foreground, under a debugger.

`launcher` prepares a sandbox and starts a process in the job's environment. There, `foreground` runs the body with a
`DebugExecution`, which reads from the real home and sends every change to the sandbox.
"""
