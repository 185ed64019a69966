"""The values of a JSON schema's `format`, as regular expressions for a whole string.

An expression may leave out rare spellings, such as a leap second, but admits nothing invalid.
"""

_HEX = "[0-9a-fA-F]"

_YEAR = "(?:[1-9][0-9]{3})"
_MULTIPLE_OF_4 = "(?:0[48]|[2468][048]|[13579][26])"  # in two digits, but not 00
_LEAP_YEAR = f"(?:[1-9][0-9]{_MULTIPLE_OF_4}|(?:[2468][048]|[13579][26])00)"
_MONTH_AND_DAY = (
    "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)"
    "|(?:0[13578]|1[02])-31)"
)
_DATE = f"(?:{_YEAR}-{_MONTH_AND_DAY}|{_LEAP_YEAR}-02-29)"
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]{{1,9}})?(?:Z|[+-]{_CLOCK})"
_DAYS = "(?:[0-9]+D|[0-9]+M(?:[0-9]+D)?|[0-9]+Y(?:[0-9]+M(?:[0-9]+D)?)?)"
_HOURS = "T(?:[0-9]+S|[0-9]+M(?:[0-9]+S)?|[0-9]+H(?:[0-9]+M(?:[0-9]+S)?)?)"

_LABEL = "[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,38}[a-zA-Z0-9])?"
_HOSTNAME = rf"{_LABEL}(?:\.{_LABEL}){{0,5}}"
_EMAIL = rf"[a-zA-Z0-9_+-]+(?:\.[a-zA-Z0-9_+-]+)*@(?:{_LABEL}\.){{1,5}}[a-zA-Z]{{2,24}}"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_IPV4_PREFIX = "/(?:3[0-2]|[12]?[0-9])"
_IPV6_PREFIX = "/(?:12[0-8]|1[01][0-9]|[1-9]?[0-9])"
_URI_CHARACTER = f"(?:[a-zA-Z0-9._~!$&'()*+,;=:@-]|%{_HEX}{{2}})"
_URI_ENDING = rf"(?:\?(?:{_URI_CHARACTER}|[/?])*)?(?:#(?:{_URI_CHARACTER}|[/?])*)?"
_URI_PATH = f"(?:{_URI_CHARACTER}+(?:/{_URI_CHARACTER}*)*)"
_AUTHORITY = f"(?:[a-zA-Z0-9._~:-]+@)?{_HOSTNAME}(?::[0-9]{{1,5}})?"
_URI = (
    "[a-zA-Z][a-zA-Z0-9+.-]*:"
    f"(?://(?:{_AUTHORITY})?(?:/{_URI_CHARACTER}*)*|/?{_URI_PATH}){_URI_ENDING}"
)
_URI_REFERENCE = f"{_URI}|(?:[a-zA-Z0-9._~-]*(?:/{_URI_PATH}?)?){_URI_ENDING}"


def _ipv6() -> str:
    """Eight groups, or up to seven around one `::`."""
    group = f"{_HEX}{{1,4}}"
    forms = [f"{group}(?::{group}){{7}}"]
    for before in range(8):
        left = f"{group}(?::{group}){{{before - 1}}}" if before else ""
        right = f"(?:{group}(?::{group}){{0,{6 - before}}})?" if before < 7 else ""
        forms.append(f"{left}::{right}")
    return f"(?:{'|'.join(forms)})"


def _uuid(version: str = _HEX, variant: str = _HEX) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(last_letters: str) -> str:
    letter = f"[A-Za-z0-9{last_letters}]"
    return f"(?:{letter}{{4}})*(?:{letter}[AQgw]==|{letter}{{2}}[AEIMQUYcgkosw048]=)?"


_IPV6 = _ipv6()

# llguidance enforces these in JSON by itself. Calls in another syntax need the expressions.
STANDARD_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P(?:{_DAYS}(?:{_HOURS})?|{_HOURS}|[0-9]+W)",
    "email": _EMAIL,
    "hostname": _HOSTNAME,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uri": _URI,
    "uuid": _uuid(),
}
# It refuses these, which pydantic, zod and OpenAPI write.
OTHER_FORMATS = {
    **{f"uuid{version}": _uuid(str(version), "[89abAB]") for version in range(1, 9)},
    **dict.fromkeys(("url", "iri", "multi-host-uri"), _URI),
    **dict.fromkeys(("uri-reference", "iri-reference"), _URI_REFERENCE),
    **dict.fromkeys(("base64", "byte"), _base64("+/")),
    "base64url": _base64("_-"),
    "idn-email": _EMAIL,
    "idn-hostname": _HOSTNAME,
    "name-email": f"{_EMAIL}|[a-zA-Z]+(?: [a-zA-Z]+)* <{_EMAIL}>",
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "ipv4interface": _IPV4 + _IPV4_PREFIX,
    "ipv6interface": _IPV6 + _IPV6_PREFIX,
    "ipvanyinterface": f"{_IPV4}{_IPV4_PREFIX}|{_IPV6}{_IPV6_PREFIX}",
    "json-pointer": "(?:/(?:[^/~]|~[01])*)*",
    "fraction": "-?[0-9]+(?:/[1-9][0-9]*)?",
    "color": f"#(?:{_HEX}{{3}}){{1,2}}",
}
# These say what a string is for, or what kind of number is meant. Any text fits them.
DESCRIPTIVE_FORMATS = frozenset(
    {"path", "file-path", "directory-path", "password", "binary"}
    | {"int32", "int64", "float", "double"}
)
