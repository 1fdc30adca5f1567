"""Ray's Jobs API, for a cluster of ours or for any dashboard."""
