"""The agent's errors."""


class NodeError(Exception):
    """This node cannot go on. The text is for the user."""


class NodeLostError(NodeError):
    """A node that was working has been lost. A restart of the cluster may help."""


def overdue(seconds: int, what: str) -> str:
    """Returns the message for a step of the start that has outlasted its deadline."""
    return f"after {seconds} s, {what}\ntry: a longer `start_timeout` in the site profile"
