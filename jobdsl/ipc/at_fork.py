"""At-fork hooks that keep a child process from holding the home's lock or corrupting the store."""

import os
import weakref
from typing import Protocol


class Closable(Protocol):
    """A file or a socket."""

    def close(self) -> None: ...


_closed_in_child: weakref.WeakSet[Closable] = weakref.WeakSet()
_leaked_in_child: weakref.WeakSet[object] = weakref.WeakSet()


def close_in_child[Resource: Closable](resource: Resource) -> Resource:
    """Register `resource`, a lock or socket, to be closed in forked children, and return it.

    Closing the child's copy leaves the parent's open.
    """
    _closed_in_child.add(resource)
    return resource


def leak_in_child(owner: object) -> None:
    """Register `owner` never to be finalized in forked children.

    Closing the store's connection in a child, even by exiting, deletes the parent's write-ahead log.
    """
    _leaked_in_child.add(owner)


def _release_in_child() -> None:
    for resource in list(_closed_in_child):
        resource.close()
    for owner in list(_leaked_in_child):
        import ctypes

        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))


os.register_at_fork(after_in_child=_release_in_child)
