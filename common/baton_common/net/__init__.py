"""Sockets, HTTP, TLS, discovery and the cluster token."""
