"""Mathematical functions, aggregates, windows, statistics and models. Their kernels are in `jobdsl.compute`."""
