"""Jupyter kernels for notebook runs.

The run's process is the Jupyter client. Its kernel is either forked from it, and so from the template, or is the
installed kernel that the option `kernel` names, which does not need jobdsl. In both cases the kernel stays in the run's
process group, which is the target of a pause, a cancel or a timeout.
"""
