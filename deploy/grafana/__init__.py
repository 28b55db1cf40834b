"""Grafana's dashboards, as code and as the JSON that it makes."""
