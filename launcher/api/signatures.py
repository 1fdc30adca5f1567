"""Makes a function's `**options` behave, and read in `help()`, as if they were spelled out."""

from __future__ import annotations

import functools
import inspect
import re
import textwrap
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from launcher.config.options import OPTIONS
from launcher.errors import suggest

P = ParamSpec("P")
R = TypeVar("R")
_KEYWORD_OF_FLAG = {flag: name for name, option in OPTIONS.items() for flag in option.flags}
_PLACEHOLDER = re.compile(r"^ +\*\*options:.*$", re.MULTILINE)


def takes_options(keywords: type) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Decorates a function that ends in `**options: Unpack[keywords]`.

    The function then raises TypeError for any other keyword, and receives paths as strings. Its
    signature lists each option, and so does its docstring, in place of the `**options:` line.
    """
    names = [name for name in OPTIONS if name in keywords.__annotations__]

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        signature = _spelled_out(inspect.signature(function), keywords, names)

        def checked(*arguments: Any, **given: Any) -> R:
            for name, value in given.items():
                if name not in signature.parameters:
                    raise TypeError(
                        f"{function.__name__}() got an unexpected keyword argument {name!r}; "
                        f"try: {suggest(name, signature.parameters)}"
                    )
                if name in names and value and OPTIONS[name].is_path:
                    is_several = OPTIONS[name].is_list and not isinstance(value, str | Path)
                    given[name] = [*map(str, value)] if is_several else str(value)
                if name in names and not value and OPTIONS[name].is_list:
                    given[name] = None
            return function(*arguments, **given)

        functools.update_wrapper(checked, function)
        checked.__dict__["__signature__"] = signature
        checked.__annotations__ = {**function.__annotations__, **keywords.__annotations__}
        del checked.__annotations__["options"]
        checked.__doc__ = _documented(inspect.getdoc(function) or "", signature.parameters)
        return checked

    return decorate


def _spelled_out(
    signature: inspect.Signature, keywords: type, names: Iterable[str]
) -> inspect.Signature:
    own = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
    options = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=keywords.__annotations__[name].__forward_arg__,
        )
        for name in names
    ]
    return signature.replace(parameters=own + options)


def _documented(docstring: str, parameters: Iterable[str]) -> str:
    """Adds an entry under `Args:` for each option that the docstring does not describe itself."""
    missing = [name for name in parameters if name in OPTIONS and f"    {name}:" not in docstring]
    entries = "\n".join(map(_entry, missing))
    return _PLACEHOLDER.sub(lambda _: entries, docstring)


def _entry(name: str) -> str:
    option = OPTIONS[name]
    text = re.sub(r"--[a-z-]+", lambda flag: f"`{_KEYWORD_OF_FLAG[flag[0]]}`", option.description)
    if option.negation:
        text += f" If False: {option.negation}"
    return textwrap.fill(
        f"{name}: {text}",
        width=92,
        initial_indent=" " * 4,
        subsequent_indent=" " * 8,
        break_on_hyphens=False,
    )
