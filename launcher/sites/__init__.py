"""The model of a site profile, and the profiles that ship with launcher."""

from launcher.sites.model import Partition, Site

__all__ = ["Partition", "Site"]
