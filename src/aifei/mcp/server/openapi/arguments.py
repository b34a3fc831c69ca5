"""An operation's parameters and body as the arguments of a tool, and a call's arguments as a request."""

import functools
import re
from collections.abc import Collection
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from ....functions import ArgumentError, Validator
from ....functions.names import fitted
from ....functions.schema import admits
from ....functions.validator import unknown_name
from .bodies import Body, is_json, read_body
from .document import Broken, Document, Json, as_dict, as_list, as_text, is_true
from .merging import types_of
from .nulls import admitting_nulls, left_out, without_forbidden_nulls
from .operations import Operation
from .paths import VARIABLE, check_value, literal, split_template
from .schemas import FILE, LONGEST_DESCRIPTION, Schemas, shortened, with_note
from .styles import TOKEN, Style, check_own_names, header_value, query_of

_PLACES = ("path", "query", "querystring", "header", "cookie")
_LEGAL_NAME = re.compile(r"[A-Za-z0-9_.-]{1,64}")  # Anthropic refuses a request with any other argument name.
_SIGNS = {"<=": "_lte", ">=": "_gte", "!=": "_ne", "<": "_lt", ">": "_gt"}
# OpenAPI says to ignore the first three. The others would change where the request goes, or how it is framed.
_OWN_HEADERS = {"accept", "content-type", "authorization", "host", "content-length", "transfer-encoding", "cookie"}
_OWN_HEADERS |= {"connection", "upgrade", "te", "expect", "proxy-authorization", "accept-encoding"}
_NO_BODY = "The API's document describes no body here. Whoever runs this server can add one with an override's `body`."


class Draft(Struct):
    """A request without its server and its credentials. All but the names of the cookies is escaped already."""

    path: str
    query: list[str]
    headers: dict[str, str]  # The names are in lower case.
    cookies: list[tuple[str, str]]
    body: bytes | None = None
    ends_empty: bool = False  # The last segment of the path is an empty value.
    left_out: list[str] = []  # The fields whose nulls the document forbids.


class _Parameter(NamedTuple):
    place: str
    style: Style
    as_json: bool
    whole_query: Body | None = None


def _legal(name: str) -> str:
    if _LEGAL_NAME.fullmatch(name):
        return name
    spelled = re.sub("[<>!]=|[<>]", lambda found: _SIGNS[found[0]], name)
    return fitted("_".join(re.findall(r"[A-Za-z0-9_.-]+", spelled)) or "argument")


def _described(schema: Json, fields: Json) -> Json:
    text = as_text(fields.get("description"))
    return schema | {"description": shortened(text, LONGEST_DESCRIPTION)} if text else schema


class Arguments:
    """The arguments of one operation's tool. `schema` is its input schema, and `template` its path.

    `supplied` has the place and the name, in lower case, of each parameter that the server sets itself, such as an
    API key. Those are no arguments. Raises `Broken` if the operation cannot be used.
    """

    def __init__(
        self, document: Document, schemas: Schemas, operation: Operation, supplied: Collection[tuple[str, str]]
    ) -> None:
        self._properties: Json = {}
        self._required: list[str] = []
        self._aliases: dict[str, str] = {}  # The names in the document that had to be changed, and their new ones.
        self._parameters: dict[str, _Parameter] = {}
        self._fields: dict[str, str] = {}  # The arguments that are fields of the body, and their names there.
        self._required_in_body: list[str] = []
        self._whole_body: str | None = None
        # The schema of the fields that a body may have besides those that it names. None is any, without saying so.
        self._extra: Any = False
        if not TOKEN.fullmatch(operation.method) or operation.method.upper() == "CONNECT":
            raise Broken("its method cannot be sent")
        given, request_body = operation.inputs()
        self.template, fixed_query = split_template(operation.path)
        parameters = self._usable(given, fixed_query, supplied)
        self._body: Body | None
        self._body, body_schema = read_body(document, schemas, request_body) or (None, {})
        self._lacks_body = not self._body and operation.method.upper() in ("POST", "PUT", "PATCH")
        self._own_names = {each["name"] for each in parameters} | as_dict(body_schema.get("properties")).keys()
        for parameter in parameters:
            self._add_parameter(document, schemas, parameter)
        self._key = self._record_key(operation.method.upper(), body_schema)
        self._key_field: str | None = None  # The argument for the body's field of that name, if the path's fills it.
        if self._body:
            self._add_body(schemas, self._body, body_schema, request_body)
            self._share_key(operation.method.upper())
        in_path = {each.style.name: name for name, each in self._parameters.items() if each.place == "path"}
        self._path, self._fixed_query = (
            [in_path[piece] if index % 2 else literal(piece) for index, piece in enumerate(VARIABLE.split(text))]
            for text in (self.template, self._without_parameters(fixed_query, parameters))
        )
        names = [(each["in"], each["name"].lower()) for each in parameters] + list(supplied)
        names += [("query", pair.partition("=")[0].lower()) for pair in fixed_query.split("&") if pair]
        self._taken = {place: frozenset(name for at, name in names if at == place) for place in ("query", "cookie")}
        self._folded = {name.casefold(): name for name in (*self._own_names, *self._properties, *(n for _, n in names))}
        is_last = self._path[-1] == "" and len(self._path) > 1 and self._path[-3].endswith("/")
        self._may_be_empty = self._path[-2] if is_last and self._path[1::2].count(self._path[-2]) == 1 else None
        self.schema: Json = {"type": "object", "properties": self._properties}
        if self._required:
            self.schema["required"] = self._required
        if self._extra is not None:
            self.schema["additionalProperties"] = self._extra
        if definitions := schemas.definitions(self.schema):
            self.schema["$defs"] = definitions

    def _usable(self, given: list[Json], fixed_query: str, supplied: Collection[tuple[str, str]]) -> list[Json]:
        """Return the parameters that become arguments. Those of the path come first, so they keep their names."""
        in_query = {each["name"] for each in given if each["in"] == "query"}
        variables = VARIABLE.findall(self.template) + [n for n in VARIABLE.findall(fixed_query) if n not in in_query]
        declared = {each["name"]: each for each in given if each["in"] == "path"}
        usable = []
        for name in dict.fromkeys(variables):
            # Google's documents write {+name}, and Amazon's {Key+}, for a value that keeps its slashes.
            bare = name.strip("+*")
            undeclared = {"in": "path", "schema": {"type": ["string", "integer"]}}  # Many ids are numbers.
            fields = declared.get(name) or declared.get(bare) or undeclared
            usable.append(({"allowReserved": True} if bare != name else {}) | fields | {"name": name, "required": True})
        for parameter in given:
            name, place = parameter["name"].lower(), parameter["in"]
            if place not in _PLACES:
                raise Broken(f"the parameter {parameter['name']!r} is in {place!r}, which is no part of a request")
            if place == "header" and (name in _OWN_HEADERS or not TOKEN.fullmatch(name)):
                continue
            if place != "path" and (place, name) not in supplied:
                usable.append(parameter)
        return sorted(usable, key=lambda parameter: _PLACES.index(parameter["in"]))

    @staticmethod
    def _without_parameters(fixed_query: str, parameters: list[Json]) -> str:
        names = {each["name"] for each in parameters if each["in"] == "query"}
        in_path = {each["name"] for each in parameters if each["in"] == "path"}
        pairs = (pair for pair in fixed_query.split("&") if pair.partition("=")[0] not in names)
        return "&".join(pair for pair in pairs if in_path.issuperset(VARIABLE.findall(pair)))

    def _add(self, own: str, place: str, schema: Json, required: bool) -> str:
        """Add an argument, and return its name. That is its own name, unless that is taken or not legal."""
        name = _legal(own)
        while name in self._properties or (name != own and name in self._own_names):
            name = fitted(f"{place}_{name}")
        if not _LEGAL_NAME.fullmatch(own):
            self._aliases.setdefault(own, name)
        self._properties[name] = schema if name == own else with_note(schema, f"(`{own}` in the {place})")
        if required:
            self._required.append(name)
        return name

    def _add_parameter(self, document: Document, schemas: Schemas, parameter: Json) -> None:
        place, node, as_json, whole_query = parameter["in"], parameter.get("schema"), False, None
        if content := as_dict(parameter.get("content")):
            media_type = next(iter(content))
            node, as_json = document.resolve(content[media_type]).get("schema"), is_json(media_type)
            if place == "querystring" and (found := read_body(document, schemas, parameter)):
                whole_query = found[0] if found[0].kind == "form" else None
        schema = _described(schemas.argument(node), parameter)
        if is_true(parameter.get("deprecated")):
            schema = schema | {"deprecated": True}
        style = Style(parameter["name"], "query" if place == "querystring" else place, parameter)
        name = self._add(parameter["name"], place, schema, is_true(parameter.get("required")))
        self._parameters[name] = _Parameter(place, style, as_json, whole_query)

    def _add_body(self, schemas: Schemas, body: Body, schema: Json, request_body: Json) -> None:
        properties, required = schemas.writable(schema)
        branches = map(schemas.merged, as_list(schema.get("oneOf")) + as_list(schema.get("anyOf")))
        # A union that only says which fields go together is left to the API. One that adds fields has to be shown.
        adds = any(as_dict(it.get("properties")).keys() - as_dict(schema.get("properties")).keys() for it in branches)
        plain_object = properties and not adds and set(types_of(schema)) <= {"object", "null"}
        extra = schema.get("additionalProperties")
        if body.kind in ("text", "bytes"):
            text = schemas.argument(schema) if types_of(schema) == ["string"] else {"type": "string"}
            whole = _described(FILE if body.kind == "bytes" else text, request_body)
            fields = f" Its fields: {', '.join(properties)}." if properties else ""
            whole = with_note(whole, f"It is sent as {body.media_type}.{fields}")
            self._whole_body = self._add("body", "request", whole, body.required)
        elif plain_object and "patternProperties" not in schema:
            for field in dict.fromkeys([*properties, *required]):
                node = properties.get(field)
                form = (
                    _described(body.files[field], schemas.merged(node))
                    if field in body.files
                    else schemas.argument(node)
                )
                if field in required and not body.required:
                    form = with_note(form, "Required if any field of the body is given.")
                name = self._add(field, "body", form, body.required and field in required)
                self._fields[name] = field
                self._required_in_body += [name] * (field in required)
            self._admit_others(schemas, schema)
        elif body.kind == "json" or properties or extra is not False:
            whole = schemas.argument(schema)
            if body.files:
                whole = whole | {"properties": whole.get("properties", {}) | body.files}
            self._whole_body = self._add("body", "request", _described(whole, request_body), body.required)

    def _record_key(self, method: str, body_schema: Json) -> str | None:
        """Return the name that both ends the path and is a field of the record, as `id` is in PUT /pets/{id}."""
        fields = as_dict(body_schema.get("properties")) if method in ("PUT", "PATCH") else {}
        return next(
            (name for name in self._parameters if name in fields and self.template.endswith(f"/{{{name}}}")), None
        )

    def _share_key(self, method: str) -> None:
        """Let the path's value stand for the record's key, where the body is a whole record or needs that field."""
        name = next((name for name, field in self._fields.items() if field == self._key), None)
        if name and (method == "PUT" or name in self._required_in_body):
            self._key_field = name
            self._required = [each for each in self._required if each != name]
            self._properties[name] = with_note(self._properties[name], f"By default, the value of `{self._key}`.")

    def _admit_others(self, schemas: Schemas, schema: Json) -> None:
        """Take a body's read-only fields, and any further ones that it does not forbid."""
        for field, form in schemas.read_only(schema).items():
            if field not in self._properties:
                self._fields[self._add(field, "body", form, False)] = field
        extra = schema.get("additionalProperties")
        if extra is True or isinstance(extra, dict):
            self._extra = schemas.argument(extra) or True
        elif extra is not False and schema.get("unevaluatedProperties") is not False:
            self._extra = None

    def _check_further(self, name: str) -> None:
        """Raise `ArgumentError` for a name that is not listed, unless the body may have it as a further field."""
        if self._extra is False:
            error = unknown_name("argument", name, list(self._properties))
            raise ArgumentError(f"{error} {_NO_BODY}") if self._lacks_body else error
        # Go reads `Branch` as `branch`, and a form's `branch[]` is `branch` too. Either would avoid a rule on it.
        known = self._folded.get(name.partition("[")[0].casefold())
        if known is not None and name not in self._own_names:
            raise ArgumentError(f"Unknown argument `{name}`. The API could take it for `{known}`.")

    @functools.cached_property
    def _validator(self) -> Validator:
        return Validator(self.schema)

    def _checked(self, given: Json, draft: Draft) -> Json:
        """Return the arguments under their listed names, without each null that can only mean "not given"."""
        arguments = {}
        for own, value in given.items():
            name = self._aliases.get(own, own)
            if name != own and name in given:
                raise ArgumentError(f"`{own}` and `{name}` are the same argument.")
            if name not in self._properties:
                self._check_further(name)
            if value is not None or name in self._required or self._carries_null(name):
                arguments[name] = value
        if self._key in arguments:
            self._place_key(self._key, arguments)
        try:
            self._validator.check(arguments)
        except ArgumentError:
            kept = without_forbidden_nulls(arguments, [self.schema], self.schema.get("$defs", {}))
            # A call with nothing but such nulls means to clear fields, and must not seem to have done so.
            if all(it is None or name in self._parameters or name == self._key_field for name, it in kept.items()):
                raise
            self._key_validator.check({name: it for name, it in kept.items() if name in self._parameters})
            self._record_validator.check(kept)
            draft.left_out = list(left_out(arguments, kept))
            arguments = kept
        return arguments

    @functools.cached_property
    def _record_validator(self) -> Validator:
        """Checks a fetched record. A null that cannot be left out is sent as it is, for the API to judge."""
        is_json_body = self._body and self._body.kind == "json"
        return Validator(admitting_nulls(self.schema)) if is_json_body else self._validator

    def _place_key(self, key: str, arguments: Json) -> None:
        """Give a fetched record's one key to both the path and the body, each in the type that it has there."""
        value, field = arguments[key], self._key_field
        forms = [value, str(value)] if type(value) is int else [value]
        arguments[key] = next((form for form in forms if self._fits(key, form)), value)
        has_body = not arguments.keys() <= self._parameters.keys() or (self._body and self._body.required)
        if field and field not in arguments and has_body:
            arguments.update([(field, form) for form in forms if self._fits(field, form)][:1])

    def _fits(self, name: str, value: Any) -> bool:
        try:
            self._key_validator.check({name: value})
        except ArgumentError:
            return False
        return True

    @functools.cached_property
    def _key_validator(self) -> Validator:
        return Validator(self.schema | {"required": []})

    def _carries_null(self, name: str) -> bool:
        if name in self._parameters or not self._body or self._body.kind != "json":
            return False
        return name != self._whole_body or admits(self._properties[name], "null")

    def draft(self, given: Json) -> Draft:
        """Check a call's arguments, and return its request. Raises `ArgumentError`."""
        draft, in_path = Draft(self._path[0], [], {}, []), {}
        arguments = self._checked(given, draft)
        for name, value in arguments.items():
            if (parameter := self._parameters.get(name)) is None:
                continue
            place, style = parameter.place, parameter.style
            if parameter.as_json:
                value = msgspec.json.encode(value).decode()
            if place == "path":
                in_path[name] = text = style.text(value)
                if text or name != self._may_be_empty:
                    check_value(name, text)
            elif value is None:
                continue
            elif place == "header":
                draft.headers[style.name.lower()] = header_value(name, style.text(value))
            elif place == "querystring":
                draft.query.append(self._whole_query(name, parameter, value))
            else:
                self._add_pairs(name, parameter, value, draft)
        if in_path:
            draft.path, draft.ends_empty = _filled(self._path, in_path), "" in in_path.values()
        if self._fixed_query != [""]:
            draft.query.insert(0, _filled(self._fixed_query, in_path))
        if self._body:
            self._write_body(self._body, arguments, draft)
        return draft

    def _add_pairs(self, name: str, parameter: Any, value: Any, draft: Draft) -> None:
        """Put an argument into the query or among the cookies."""
        place, style = parameter.place, parameter.style
        pairs = style.pairs(value)
        if isinstance(value, dict):
            check_own_names(name, style.name, pairs, self._taken[place])
        if place == "cookie":
            draft.cookies += pairs
        elif pairs:
            draft.query.append(query_of(pairs))

    def _whole_query(self, name: str, parameter: _Parameter, value: Any) -> str:
        if parameter.whole_query is None:
            return parameter.style.text(value)
        if isinstance(value, dict):
            check_own_names(name, "", [(key, "") for key in value], self._taken["query"])
        return parameter.whole_query.write(value)[0].decode()

    def _write_body(self, body: Body, arguments: Json, draft: Draft) -> None:
        if self._whole_body:
            if self._whole_body not in arguments:
                return
            value = arguments[self._whole_body]
        else:
            named = [
                (self._fields.get(name, name), it) for name, it in arguments.items() if name not in self._parameters
            ]
            if not (value := dict(named)) and not body.required:
                return
            for name in self._required_in_body:
                if name not in arguments:
                    raise ArgumentError(f"`{name}` is required if any field of the body is given.")
        data, media_type = body.write(value)
        if media_type:
            draft.body, draft.headers["content-type"] = data, media_type


def _filled(pieces: list[str], values: dict[str, str]) -> str:
    """Join pieces in which every second one is the name of a value."""
    return "".join([values[piece] if index % 2 else piece for index, piece in enumerate(pieces)])
