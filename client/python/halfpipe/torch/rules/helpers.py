"""Functions in Halfpipe's language that a program gets if its terms call them."""

import re

HELPERS: dict[str, str] = {}


def helper(source: str) -> None:
    (name,) = re.findall(r"(?m)^def (\w+)", source)
    HELPERS[name] = source.strip()
