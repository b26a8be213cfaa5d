"""The host's framing, on asyncio streams."""

import asyncio

from jobdsl.ipc.protocol import HEADER_BYTES

DISCONNECT_ERRORS = (ConnectionError, asyncio.IncompleteReadError)


async def read_message(reader: asyncio.StreamReader) -> bytes:
    """Return the next message of `reader` without its length prefix. Raise one of `DISCONNECT_ERRORS` at EOF."""
    return await reader.readexactly(int.from_bytes(await reader.readexactly(HEADER_BYTES)))
