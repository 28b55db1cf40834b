"""The master's HTTP and websocket routes."""
