"""The one process that owns a home, and how other processes connect to it: lock, socket, client, loop and standby.

    clients          client.py, health_check.py
    the host         server.py (the loop), supervisor.py, listener.py, burst_detection.py, disk_space.py,
                     heartbeat.py, log.py
    host election    lock.py, failover.py, standby.py, serve.py, upgrades.py
    startup          autostart.py, persistence_checks.py
    used by workers  pause_lock.py

It may import `scheduling`, `ipc`, `home` and `errors`. It is independent of the language, and its worker pools are
injected.
"""
