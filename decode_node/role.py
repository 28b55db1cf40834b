"""The decode role.

Reserving room and importing KV is what every node does when it takes over a stream (`node_runtime.arrivals`).
A decode node differs in that the master sends it every log that way, so that no prompt holds up its streams.
"""

from node_runtime.role import Role


class DecodeRole(Role):
    name = "decode"
