"""Code that runs inside the user's own Pythons, as each starts; see host/python_hooks.py.

Each module is copied out alone, so it imports nothing of the agent's.
"""
