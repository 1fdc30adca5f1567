"""It keeps the name of the package `kube` here apart from that in support/."""
