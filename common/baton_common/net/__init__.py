"""Sockets, URLs, TLS and the cluster token."""
