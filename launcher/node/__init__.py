"""The agent that runs on each compute node.

It runs on the Python of the user's environment, so it may use only the standard library of
Python 3.8. It is shipped as agent.pyz under another package name, so its imports are relative.
"""
