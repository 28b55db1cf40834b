"""A reverse proxy on loopback that serves each target under a path of its own, and strips that path."""

import asyncio
import socket
import threading
from contextlib import contextmanager, suppress


@contextmanager
def prefix_proxy(ports):
    """`ports` gives the target's port for each prefix. Yields the proxy's URL. Any other path gets 404."""

    async def copy(source, sink):
        with suppress(OSError):
            while data := await source.read(1 << 16):
                sink.write(data)
                await sink.drain()
        sink.close()

    async def forward(reader, writer):
        try:
            method, path, rest = (await reader.readuntil(b"\r\n\r\n")).decode().split(" ", 2)
            prefix = next((prefix for prefix in ports if path.startswith(f"{prefix}/")), None)
            if prefix is None:
                writer.write(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")
                return
            if "upgrade: websocket" not in rest.lower():  # only a connection's first request is rewritten
                lines = [line for line in rest.split("\r\n") if line and not line.lower().startswith("connection:")]
                rest = "\r\n".join([*lines, "Connection: close", "", ""])
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", ports[prefix])
            try:
                far_writer.write(f"{method} {path.removeprefix(prefix)} {rest}".encode())
                await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))
            finally:
                far_writer.close()
        except (OSError, EOFError, asyncio.CancelledError):
            pass
        finally:
            writer.close()

    async def serve():
        server = await asyncio.start_server(forward, sock=listener)
        await asyncio.to_thread(stop.wait)
        server.close()  # `async with` would wait for the nodes to hang up, from Python 3.12 on

    listener, stop = socket.create_server(("127.0.0.1", 0)), threading.Event()
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    (thread := threading.Thread(target=lambda: asyncio.run(serve()), daemon=True)).start()
    try:
        yield url
    finally:
        stop.set()
        thread.join()
