"""Sends built artifacts to a container engine, a registry or a release, and downloads them."""
