"""Matching URIs against RFC 6570 templates, with no backtracking: the time is linear in the URI's length."""

import re
from urllib.parse import quote, unquote

from msgspec import Struct, structs

Values = dict[str, str | list[str]]

_VISIBLE = "".join(map(chr, range(33, 127)))


class _Variable(Struct, frozen=True):
    lead: str  # the literal text before it
    name: str
    stops: str  # characters that end its value
    explode: str = ""  # the separator of a list
    optional: bool = False

    @property
    def wide(self) -> bool:
        return "/" not in self.stops


def normalize(uri: str) -> str:
    """One spelling for a URI, whether its spaces and Chinese came escaped or not."""
    escaped = quote(uri, safe=_VISIBLE)
    return re.sub("%[0-9a-fA-F]{2}", lambda match: match[0].upper(), escaped) if "%" in escaped else escaped


class UriTemplate:
    """Raises ValueError for syntax that cannot be matched back unambiguously."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._path: list[_Variable] = []
        self._query: dict[str, bool] = {}  # whether each name takes a list
        self._query_mark = "?"
        literal, *rest = re.split(r"\{([^{}]*)\}", text)
        self.prefix = literal = self._literal(literal)
        for expression, following in zip(rest[::2], rest[1::2], strict=True):
            literal = self._expression(expression, literal) + self._literal(following)
            if self._query and following:
                raise self._refuse("nothing can follow the query")
        self._tail = literal
        self.names = [variable.name for variable in self._path] + list(self._query)
        self.optional = {variable.name for variable in self._path if variable.optional} | set(self._query)
        if len(set(self.names)) < len(self.names):
            raise self._refuse("a variable is used twice")
        if sum(variable.wide for variable in self._path) > 1:
            raise self._refuse("only one variable may span slashes")

    def _refuse(self, reason: str) -> ValueError:
        return ValueError(f"Unsupported URI template {self.text!r}: {reason}")

    def _literal(self, text: str) -> str:
        if "{" in text or "}" in text:
            raise self._refuse("its braces do not pair up")
        return normalize(text)

    def _expression(self, expression: str, literal: str) -> str:
        operator = expression[0] if expression and expression[0] in "+#./;?&" else ""
        for index, spec in enumerate(expression[len(operator) :].split(",")):
            name, explode = spec.removesuffix("*"), spec.endswith("*")
            if not re.fullmatch(r"\w+", name) or (explode and operator not in ("/", ".", "?", "&")):
                raise self._refuse(f"{{{expression}}} cannot be matched")
            if operator in ("?", "&"):
                if not self._query:
                    self._query_mark = operator
                self._query[name] = explode
                continue
            if self._query:
                raise self._refuse("nothing can follow the query")
            joiner = {"/": "/", ".": ".", ";": f";{name}="}.get(operator) or ("," if index else operator.strip("+"))
            if self._path and not literal + joiner:
                raise self._refuse("two variables need some text between them")
            wide = operator in ("+", "#") or (explode and operator == "/")
            optional = operator in ("/", ".", ";", "#") and not literal
            stops = "" if wide else "/?#"
            self._path.append(_Variable(literal + joiner, name, stops, operator if explode else "", optional))
            if len(self._path) == 1 and operator in ("/", ".", ";", "#"):  # the prefix stays when it is left out
                self._path[0] = structs.replace(self._path[0], optional=True)
            literal = ""
        return literal

    def match(self, uri: str) -> Values | None:
        """The decoded variables of a normalized URI; None if it does not fit, or a value climbs out."""
        query = ""
        if self._query:
            uri, _, query = uri.partition(self._query_mark)
        if not uri.endswith(self._tail):
            return None
        uri, variables = uri[: len(uri) - len(self._tail)], self._path
        while (found := _split(uri, variables, self.prefix if self._path else "")) is None:
            if not variables or not variables[-1].optional:
                return None
            variables = variables[:-1]
        try:
            values: Values = {}
            for variable, raw in zip(variables, found, strict=True):
                rooted = variable.lead.endswith("/") and not (variable.wide and variable.lead == "file://")
                parts = raw.split(variable.explode) if variable.explode else [raw]
                decoded = [_decode(part, rooted) for part in parts]
                values[variable.name] = decoded if variable.explode else decoded[0]
            return values | self._read_query(query)
        except ValueError:
            return None

    def _read_query(self, query: str) -> Values:
        found: dict[str, list[str]] = {}
        for pair in query.partition("#")[0].split("&"):
            name, _, raw = pair.partition("=")
            if (name := unquote(name)) in self._query:
                found.setdefault(name, []).append(_decode(raw, rooted=True))
        return {name: values if self._query[name] else values[0] for name, values in found.items()}


def _split(text: str, variables: list[_Variable], bare: str) -> list[str] | None:
    """Values before the one that spans slashes are cut from the left, and those after it from the right."""
    if not variables:
        return [] if text == bare else None
    if not text.startswith(variables[0].lead):
        return None
    middle = next((index for index, variable in enumerate(variables) if variable.wide), len(variables) - 1)
    start, end = len(variables[0].lead), len(text)
    left, right = [], []
    for variable in variables[1 : middle + 1]:
        if (cut := text.find(variable.lead, start + 1)) < 0:
            return None
        left.append(text[start:cut])
        start = cut + len(variable.lead)
    for variable in reversed(variables[middle + 1 :]):
        if (cut := text.rfind(variable.lead, start, end - 1)) < 0:
            return None
        right.append(text[cut + len(variable.lead) : end])
        end = cut
    values = [*left, text[start:end], *reversed(right)]
    pairs = zip(values, variables, strict=True)
    return values if all(value and not any(stop in value for stop in v.stops) for value, v in pairs) else None


def _decode(raw: str, rooted: bool) -> str:
    value = unquote(raw, errors="strict")
    # Joined to a folder, an absolute path leaves it as surely as `..` does.
    if "\0" in value or ".." in re.split(r"[/\\]", value) or (rooted and re.match(r"[/\\]|[A-Za-z]:[/\\]", value)):
        raise ValueError(value)
    return value
