"""The conda half of an environment."""
