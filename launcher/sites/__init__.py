"""A site is data: the profile model, and the profiles that ship with launcher."""

from launcher.sites.loading import load_site, site_names
from launcher.sites.model import Partition, Site

__all__ = ["Partition", "Site", "load_site", "site_names"]
