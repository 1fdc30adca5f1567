"""The pip half of an environment."""
