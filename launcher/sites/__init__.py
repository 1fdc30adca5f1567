"""A site is data: the model of a profile, and the profiles that ship with launcher."""

from launcher.sites.model import Partition, Site

__all__ = ["Partition", "Site"]
