"""A client for Ray's Jobs API, and a local proxy to the dashboard."""
