"""Who may log in: a person's account at the provider, and the `allow` setting that judges it."""

import logging
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, TypeAlias

from msgspec import Struct

from .....concurrency import call
from .....spelling import suggest
from ....protocol.issuers import scope_list
from ...core.identity import User
from .errors import GrantError

_log = logging.getLogger("aifei.mcp")


class Account(Struct, frozen=True):
    """What the provider says of a person. An `allow` function is given one.

    `id` never changes. `name` is the GitHub login, and empty elsewhere. `emails` has only verified addresses.
    `organizations` are those that the person is a member of: GitHub's, the Google Workspace domain or the Entra tenant
    id. `groups` are GitHub's teams and those above them as "org/team", or the groups and roles in the token. `claims`
    is the provider's own description.
    """

    id: str
    name: str = ""
    emails: tuple[str, ...] = ()
    organizations: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()
    claims: dict[str, Any] = {}

    def __repr__(self) -> str:
        return f"Account({self.id!r})"


def name_of(account: Account) -> str:
    """Return what a person knows their account by. It is only for showing, since nobody may have verified it."""
    claims = account.claims
    return str(account.name or claims.get("email") or claims.get("preferred_username") or account.id)[:200]


Allow: TypeAlias = Iterable[str] | Mapping[str, Iterable[str]] | Callable[[Account], Any]

_VALUES: dict[str, Callable[[Account], Iterable[str]]] = {
    "id": lambda account: (account.id, str(account.claims.get("oid", ""))),
    "user": lambda account: (account.name, *account.emails),
    "domain": lambda account: (email.rpartition("@")[2] for email in account.emails),
    "org": lambda account: account.organizations,
    "group": lambda account: account.groups,
}


class AdmissionRules:
    """The `allow` setting. `scopes` are given to everyone that it admits without naming scopes.

    `kinds` are the kinds of rule that the provider has to tell us about, and `scopes` becomes all that are named.
    Raises ValueError for a rule that is mistyped, and for no rules at all.
    """

    def __init__(self, allow: Allow, scopes: str | Iterable[str], *, groups_ignore_case: bool) -> None:
        self._function = allow if callable(allow) else None
        self._common = scope_list(scopes)
        self._exact = {"id"} if groups_ignore_case else {"id", "group"}
        self._rules: list[tuple[str, str, tuple[str, ...]]] = []
        if not callable(allow):
            if not allow or isinstance(allow, str | bool):
                raise ValueError('allow says who may log in: a list such as ["org:acme"], a mapping or a function.')
            for rule in allow:
                granted = scope_list(allow[rule] or ()) if isinstance(allow, Mapping) else ()
                self._rules.append((*self._parse(rule), granted))
        self.kinds = set(_VALUES) if self._function else {kind for kind, _, _ in self._rules}
        if any(kind == "user" and "@" in value for kind, value, _ in self._rules):
            self.kinds.add("domain")  # Both need the person's addresses.
        self.scopes = scope_list(self._common, *(granted for _, _, granted in self._rules))

    def _parse(self, rule: str) -> tuple[str, str]:
        kind, _, value = (part.strip() for part in str(rule).partition(":"))
        if kind not in _VALUES:
            raise ValueError(
                f"The rule {rule!r} in allow is not KIND:VALUE with a known kind; {suggest(kind, _VALUES)}"
            )
        if not (value := value.removeprefix("@")) or "*" in value:
            raise ValueError(f"The rule {rule!r} in allow needs one exact value. For anything else, give a function.")
        return kind, self._fold(kind, value)

    def _fold(self, kind: str, value: str) -> str:
        # Only ASCII is folded, because some other letters fold into ASCII ones.
        return value if kind in self._exact else value.encode().lower().decode()

    async def require(self, account: Account) -> User:
        """Return the user that an account stands for. Raises `GrantError`, which names it, if it may not log in."""
        if (user := await self._admit(account)) is None:
            _log.info("The account %r is not allowed to log in.", name_of(account))
            raise GrantError("access_denied", f"The account {name_of(account)} is not allowed to use this server.")
        return user

    async def _admit(self, account: Account) -> User | None:
        if self._function:
            verdict = await call(self._function, account)
            if isinstance(verdict, User):
                return verdict
            return User(account.id, self._common, account.claims) if verdict is True else None
        scopes = self.scopes_under(self.fitting(account))
        return None if scopes is None else User(account.id, scopes, account.claims)

    def fitting(self, account: Account) -> tuple[str, ...]:
        """Return the rules that admit an account."""
        return tuple(
            f"{kind}:{value}"
            for kind, value, _ in self._rules
            if any(self._fold(kind, given) == value for given in _VALUES[kind](account))
        )

    def remaining(self, scopes: Iterable[str], admitted_by: Collection[str]) -> tuple[str, ...] | None:
        """Return those of a person's scopes that the rules which admitted them still give, or None if all are gone."""
        if self._function or not admitted_by:  # Only asking the provider again can tell.
            return tuple(scopes)
        given = self.scopes_under(admitted_by)
        return None if given is None else tuple(scope for scope in scopes if scope in given)

    def scopes_under(self, rules: Collection[str]) -> tuple[str, ...] | None:
        """Return the scopes of a person whom these rules fit, or None if `allow` has none of them."""
        matched = [granted for kind, value, granted in self._rules if f"{kind}:{value}" in rules]
        return scope_list(self._common, *matched) if matched else None
