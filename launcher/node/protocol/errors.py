"""The agent's errors."""


class NodeError(Exception):
    """This node cannot go on. The text is for the user."""


class NodeLostError(NodeError):
    """A node that was working has been lost. A restart of the cluster may help."""
