"""pip weighs a release's files from all indexes together, where uv stops at the first index."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from launcher.build.pip.file_choice import chosen_files
from launcher.build.pip.indexes import Indexes
from launcher.build.pip.resolver import ALONE, Question, Resolver
from launcher.build.spec.pins import Pin

_NO_VERSION = "0.dev0"


def from_best_index(resolver: Resolver, pins: Sequence[Pin], formats: Sequence[str]) -> list[Pin]:
    """Returns each pin as the index with pip's choice of file has it."""
    places = list(_places(Indexes.of(resolver.spec)))
    if len(places) < 2 or not pins:
        return list(pins)
    offers: dict[str, list[Pin]] = {pin.name: [] for pin in pins}
    for place in places:
        for offer in _offers(resolver, place, pins, formats):
            offers[offer.name].append(offer)
    merged = [
        replace(p, files=tuple(f for each in offers[p.name] for f in each.files)) for p in pins
    ]
    chosen = chosen_files(resolver.spec, merged, resolver.target)
    return [next((o for o in offers[p.name] if chosen[p.name] in o.files), p) for p in pins]


def _places(indexes: Indexes) -> Iterator[Indexes]:
    """Yields each by itself, in the order in which pip reads them."""
    yield from (Indexes(links=(url,), links_only=True) for url in indexes.links)
    if not indexes.links_only:
        yield from (Indexes(url) for url in (indexes.main, *indexes.extra))


def _offers(
    resolver: Resolver, place: Indexes, pins: Sequence[Pin], formats: Sequence[str]
) -> list[Pin]:
    """Returns the pins whose release that place has, with its files."""
    # With a made-up release to fall back on, uv has an answer for every package.
    stems = (f"{pin.name.replace('-', '_')}-{_NO_VERSION}" for pin in pins)
    names = (stem + ending for stem in stems for ending in (".tar.gz", "-py3-none-any.whl"))
    page = resolver.work / "fallback.html"
    page.write_text("".join(f'<a href="{name}#sha256={"0" * 64}">file</a>\n' for name in names))
    versions = {pin.name: pin.version for pin in pins}
    question = Question(
        [*formats, *(f"{name}<={version.partition('+')[0]}" for name, version in versions.items())],
        preferred=versions,
        arguments=(*ALONE, "--prerelease=allow"),
        indexes=replace(place, links=(*place.links, page.as_uri())),
    )
    return [found for found in resolver.pins(question) if found.version == versions[found.name]]
