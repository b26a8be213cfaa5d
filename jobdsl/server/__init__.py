"""The server of `jobdsl listen`, which implements DolphinDB's wire protocol over TCP and WebSocket.

`listener` accepts connections and supervises one process for each. In that process, `transports` carries the bytes,
`messages` frames them, `decoder` and `encoder` convert the values, and `handler` runs the requests in a session.
"""
