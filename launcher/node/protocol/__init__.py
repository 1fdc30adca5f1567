"""What the agent and its clients share. Clients import no other part of `launcher.node`."""
