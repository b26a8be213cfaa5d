"""Runs bodies on a Dask cluster.

    host: ClusterPool <-socket-> client process <-Dask scheduler-> Agent in a Dask worker -> LocalPool -> run

The pool offers each batch of tasks to Dask as a *reservation*: a Dask task that carries only a *ticket*, the batch's
random ID. Dask chooses the worker, and the reservation takes one of its threads and the job's resources. The worker's
agent presents the ticket, and the pool grants it once, after writing the grant to disk. So a reservation that Dask
repeats or starts late runs nothing. A reservation whose runs were short is briefly offered to the pool again, which
saves the next ticket a Dask task.

The agent runs the tasks with a `LocalPool` in a temporary proxy home. It retains each log and outcome until the host
has committed it. After a disconnection, the pool and the agent begin a new *conversation* by reconciling their state.

Dask has no public API to add a handler to a worker or to call one through its scheduler. The agent and the connection
use `Worker.handlers`, `Worker.extensions` and `Scheduler.proxy`, which is why the version of Dask has an upper bound.
"""
