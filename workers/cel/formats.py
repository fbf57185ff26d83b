"""The formats of Kubernetes' `format` library. Verdicts are Kubernetes'; the words are not."""

import re
from collections.abc import Callable
from datetime import date

from workers.cel.urls import is_url

_LABEL = r"[a-z0-9](?:[-a-z0-9]*[a-z0-9])?"
_NAME = r"[A-Za-z0-9](?:[-A-Za-z0-9_.]*[A-Za-z0-9])?"
_UUID = "-?".join(f"[0-9A-Fa-f]{{{digits}}}" for digits in (8, 4, 4, 4, 12))
_BASE64 = r"(?:[A-Za-z0-9+/]{4})*[A-Za-z0-9+/]{2}(?:==|[A-Za-z0-9+/][A-Za-z0-9+/=])"
_TIME = r"(?:[01][0-9]|2[0-3])(?::[0-5][0-9]){2}(?:.[0-9]+)?(?:z|[-+][0-9]{2}:[0-9]{2})"

_Check = Callable[[str], object]


def _matching(pattern: str, longest: int) -> _Check:
    return lambda text: len(text) <= longest and re.fullmatch(pattern, text)


def _prefix_for(check: _Check) -> _Check:
    """Kubernetes puts a letter in place of a final dash, and of the character before it."""
    return lambda text: check(re.sub(r"(?s).-\Z", "a", text))


_label = _matching(_LABEL, 63)
_rfc_1035_label = _matching(rf"(?=[a-z]){_LABEL}", 63)
_subdomain = _matching(rf"{_LABEL}(?:\.{_LABEL})*", 253)
_name = _matching(_NAME, 63)


def _is_qualified_name(text: str) -> bool:
    prefix, slash, name = text.rpartition("/")
    return bool(_name(name) and (not slash or _subdomain(prefix)))


def _is_date(text: str) -> bool:
    if not (match := re.fullmatch(r"([0-9]{4})-([0-9]{2})-([0-9]{2})", text)):
        return False
    year, month, day = map(int, match.groups())
    try:
        date(year or 400, month, day)  # Python has no year 0, which is a leap year
    except ValueError:
        return False
    return True


def _is_datetime(text: str) -> bool:
    day, _, time = text.lower().partition("t")
    return _is_date(day) and bool(re.fullmatch(_TIME, time))


FORMATS: dict[str, _Check] = {
    "dns1123Label": _label,
    "dns1123Subdomain": _subdomain,
    "dns1035Label": _rfc_1035_label,
    "dns1123LabelPrefix": _prefix_for(_label),
    "dns1123SubdomainPrefix": _prefix_for(_subdomain),
    "dns1035LabelPrefix": _prefix_for(_rfc_1035_label),
    "qualifiedName": _is_qualified_name,
    "labelValue": lambda text: not text or _name(text),
    "uri": is_url,
    "uuid": re.compile(_UUID).fullmatch,
    "byte": re.compile(_BASE64).fullmatch,
    "date": _is_date,
    "datetime": _is_datetime,
}


def format_errors(name: bytes, text: str) -> list[str]:
    return [] if FORMATS[name.decode()](text) else [f"invalid {name.decode()}"]
