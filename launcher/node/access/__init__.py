"""The ways into a node: commands, terminals, ports and servers."""
