"""The URL of a cursor store's server. Its password may be percent-encoded or raw."""

import re
from dataclasses import dataclass, field
from urllib.parse import quote, unquote, urlencode

from paimon_sync.config.urls import parse_query
from paimon_sync.errors import InvalidArgument
from paimon_sync.redaction import REDACTED, find_secrets, is_secret_name, redact_value

_NO_USER_INFO_PATTERN = re.compile(r"[^:@/?]*(?::\d+(?:,[^:@/?]+)?)*(?:/[^@?]*)?\?")
# An @ after `@hosts/path?name=` belongs to a parameter's value, and does not end the password,
# unless another `hosts/` follows it.
_URL_WITH_QUERY_PATTERN = re.compile(
    r"([^?]*)@([\w.,:%\[\]-]*/[\w.%-]*\?[\w.-]+=(?:[^@]|@(?![^/?&]*/))*)"
)


@dataclass(frozen=True)
class StoreUrl:
    """The decoded components of `scheme://user:password@hosts/path?options`."""

    scheme: str
    user: str
    password: str = field(repr=False)
    hosts: str
    path: str
    options: tuple[tuple[str, str], ...] = field(repr=False)

    def __post_init__(self) -> None:
        # `redacted` and the server's errors include these components.
        public_options = [option for option in self.options if not is_secret_name(option[0])]
        if find_secrets([self.user, self.hosts, self.path, public_options]):
            raise InvalidArgument(
                "The value of `store` has a password inside its host, path or another parameter",
                remedy="Separate a URL's parameters with ? and &, and a DSN's with spaces.",
            )

    @classmethod
    def parse(cls, scheme: str, remainder: str) -> StoreUrl:
        """Parse `{scheme}://{remainder}`."""
        if _NO_USER_INFO_PATTERN.match(remainder):
            user_info, location = "", remainder
        elif match := _URL_WITH_QUERY_PATTERN.fullmatch(remainder):
            user_info, location = match.groups()
        else:
            user_info, _, location = remainder.rpartition("@")
        user, _, password = user_info.partition(":")
        location, _, query = location.partition("?")
        hosts, _, path = location.partition("/")
        if not all(re.match(r"[\w.%-]+=", pair) for pair in query.split("&") if pair):
            raise InvalidArgument(
                "The query of the `store` URL must consist of name=value pairs",
                remedy="In a password, write & as %26 and ? as %3F.",
            )
        options = tuple(parse_query(query))
        return cls(scheme, unquote(user), unquote(password), hosts, unquote(path), options)

    @property
    def secrets(self) -> list[str]:
        return list(find_secrets([{"password": self.password}, dict(self.options)]))

    @property
    def redacted(self) -> str:
        """The complete URL, with `***` for each password."""
        user_info = quote(self.user, safe="") + (f":{REDACTED}" if self.password else "")
        path = f"/{quote(self.path, safe='/{}')}" if self.path else ""
        options = [(name, redact_value(value, name)) for name, value in self.options]
        query = f"?{urlencode(options, safe='/*', quote_via=quote)}" if options else ""
        return f"{self.scheme}://{user_info}{'@' if user_info else ''}{self.hosts}{path}{query}"
