"""HTTP requests, as in DolphinDB's httpClient plugin."""

import re
from typing import TYPE_CHECKING, Any
from urllib.parse import urljoin, urlsplit

from jobdsl.errors import Error
from jobdsl.lazy import import_lazily
from jobdsl.values import Dictionary, Value, format_scalar, typestr
from jobdsl.values.arguments import as_str, require_at_least
from jobdsl.values.context import get_context
from jobdsl.values.registry import builtin

if TYPE_CHECKING:
    import requests
    import urllib3
else:
    requests, urllib3 = import_lazily("requests"), import_lazily("urllib3")

_DEFAULT_TIMEOUT_SECONDS = 300.0
_MAX_RESPONSE_BYTES = 2**30
_MAX_REDIRECTS = 30
_METHOD_PRESERVING_REDIRECTS = (307, 308)  # these also preserve the body
_SEE_OTHER = 303  # the client fetches the result with GET
_CREDENTIAL_HEADER_PATTERN = re.compile("auth|cookie|key|token|secret|pass", re.IGNORECASE)


def _register_http_method(method: str) -> None:
    @builtin(f"httpClient::http{method.title()}", help=f"Send a {method} request to url. timeout is in milliseconds.")
    def send_request(
        url: str, params: Value = None, timeout: int = 0, headers: Value = None, config: Value = None
    ) -> Dictionary:
        parameters = params if isinstance(params, str) else _to_string_dict(params, "params")
        content: dict[str, Any]
        if method == "GET":
            content = {"params": parameters}
        else:
            content = {"data": parameters.encode() if isinstance(parameters, str) else parameters}
        timeout_seconds = require_at_least(0, timeout, "timeout") / 1000 or _DEFAULT_TIMEOUT_SECONDS
        proxy = _to_string_dict(config, "config").get("proxy", "")
        return _send_request(
            method, url if "://" in url else f"http://{url}", _parse_headers(headers), content, timeout_seconds, proxy
        )


for _method in ("GET", "POST", "PUT", "DELETE"):
    _register_http_method(_method)


def _send_request(
    method: str, url: str, headers: dict[str, str], content: dict[str, Any], timeout_seconds: float, proxy: str
) -> Dictionary:
    if method != "GET" and not any(name.lower() == "content-type" for name in headers):
        headers["Content-Type"] = "application/x-www-form-urlencoded"
    # A per-scheme proxy from the environment would override an "all" entry, so set both schemes.
    options = {"timeout": timeout_seconds, "proxies": dict.fromkeys(("http", "https"), proxy) if proxy else {}}
    try:
        with (
            requests.Session() as session,
            _follow_redirects(session, method, url, headers, content, options) as response,
        ):
            body = response.raw.read(_MAX_RESPONSE_BYTES + 1, decode_content=True)
    except (OSError, ValueError, urllib3.exceptions.HTTPError) as error:
        # The original message would leak the URL and headers, including any token, into the log.
        raise Error(f"The request to {_extract_host(url)} failed: {_describe_root_cause(error)}.") from None
    if len(body) > _MAX_RESPONSE_BYTES:
        raise Error("The response is over the limit of 1 GB.")
    lines = [f"HTTP/1.1 {response.status_code} {response.reason}", *map(": ".join, response.headers.items())]
    charset = response.encoding if "charset" in response.headers.get("Content-Type", "").lower() else None
    return Dictionary.from_fields(
        {
            "responseCode": response.status_code,
            "headers": "\r\n".join(lines),
            "text": _decode_body(body, charset or "utf-8", url),
            "elapsed": response.elapsed.total_seconds(),
        }
    )


def _follow_redirects(
    session: requests.Session,
    method: str,
    url: str,
    headers: dict[str, str],
    content: dict[str, Any],
    options: dict[str, Any],
) -> requests.Response:
    """Send a `method` request to `url` through `session`, follow redirects and return the final response.

    The redirect handling in `requests` would change a POST to a GET, and let .netrc override an explicit header.
    """
    for _ in range(_MAX_REDIRECTS):
        auth = _select_auth(url, headers)
        encoded = {name: value.encode() for name, value in headers.items()}
        response = session.request(
            method, url, headers=encoded, auth=auth, stream=True, allow_redirects=False, **content, **options
        )
        if not response.is_redirect:
            return response
        status = response.status_code
        target = urljoin(url, session.get_redirect_target(response))
        if method != "GET" and status not in _METHOD_PRESERVING_REDIRECTS:
            action = "fetched with GET" if status == _SEE_OTHER else "not followed, since it would become a GET"
            get_context().log(f"The {method} to {_extract_host(url)} got the redirect {status}, which is {action}.")
            if status != _SEE_OTHER:
                return response
            method = "GET"
        response.close()
        if session.should_strip_auth(url, target):
            headers = {name: value for name, value in headers.items() if not _CREDENTIAL_HEADER_PATTERN.search(name)}
        url = target
        if method == "GET":
            content = {}
    raise Error(f"The request to {_extract_host(url)} was redirected {_MAX_REDIRECTS} times.")


def _select_auth(url: str, headers: dict[str, str]) -> Any:
    """Return the `auth` argument of `requests` for `url` and `headers`. Any value disables its .netrc lookup."""
    if any(name.lower() == "authorization" for name in headers):
        return lambda request: request
    return requests.utils.get_auth_from_url(url) if "@" in urlsplit(url).netloc else None


def _extract_host(url: str) -> str:
    return re.split("[/?#]", url.partition("://")[2])[0].rpartition("@")[2]


def _decode_body(body: bytes, charset: str, url: str) -> str:
    try:
        return body.decode(charset)
    except LookupError, UnicodeError:
        get_context().log(
            f"The response from {_extract_host(url)} is not {charset} text. Invalid bytes were replaced by \ufffd."
        )
        return body.decode(errors="replace")


def _describe_root_cause(error: BaseException) -> str:
    root = error
    while cause := root.__cause__ or root.__context__:
        root = cause
    return getattr(root, "strerror", None) or type(error).__name__


def _parse_headers(headers: Value) -> dict[str, str]:
    if not isinstance(headers, str):
        return _to_string_dict(headers, "headers")
    name, colon, value = headers.partition(":")
    if headers and not colon:
        raise Error('headers must be a dictionary, or a string such as "Accept: text/csv".')
    return {name.strip(): value.strip()} if headers else {}


def _to_string_dict(dictionary: Value, name: str) -> dict[str, str]:
    if dictionary is not None and not isinstance(dictionary, Dictionary):
        raise Error(f"{name} must be a dictionary of strings, not {typestr(dictionary)}.")
    items = () if dictionary is None else dictionary.items()
    return {as_str(key, f"A key of {name}"): _format_losslessly(value) for key, value in items}


def _format_losslessly(value: Value) -> str:
    """Format `value` as a string. Floats keep full precision, which `string` would round to six decimals."""
    return repr(value).removesuffix(".0") if isinstance(value, float) and value == value else format_scalar(value)
