"""Masks passwords and secrets in text that is stored, listed or sent."""

import functools
import re
from collections.abc import Mapping
from urllib.parse import unquote

MIN_SECRET_LENGTH = 6
# A password that is shorter than `MIN_SECRET_LENGTH` is masked only as a whole word.
_MIN_PASSWORD_LENGTH = 4
_PASSWORD_VARIABLE_NAME = re.compile(
    r"PASSW(?:OR)?D|PASSPHRASE|PASSCODE|(?:^|_)PASS(?:_|$)|_PWD|(?:SECRET|TOKEN|(?:API|SECRET)_?KEY)$", re.IGNORECASE
)
_FLAG_VALUES = frozenset(["true", "false", "none", "null"])
# A preview may cut a long secret. Its remainder is masked if it has this many characters and an ellipsis follows.
_MIN_PREFIX_LENGTH = 12
SECRET_VARIABLE_NAME = re.compile("KEY|TOKEN|SECRET|PASS|CREDENTIAL|_PWD", re.IGNORECASE)
# As in postgres://user:password@host, or in the connection string Server=db;Pwd=password.
EMBEDDED_PASSWORD = re.compile(r"(?:^|//)[^\s/:@]*:([^\s/]+)@|\b(?:password|pwd)=([^\s;&]+)", re.IGNORECASE)

_PASSWORD_FUNCTIONS = "login|createUser|changePwd|resetPwd|sendEmail|create_user|change_password|reset_password"
_PASSWORD_FUNCTIONS += "|mysql::connect|odbc::connect"
_ATOM = r""""[^"\n]*+"|'[^'\n]*+'|[^(){}]"""
_MAX_DEPTH = 8
_ARGUMENTS = functools.reduce(lambda inner, _: rf"(?:{_ATOM}|[({{]{inner}[)}}])*+", range(_MAX_DEPTH), "")
# The arguments may span several lines, and an excerpt may lack the closing bracket.
_PASSWORD_CALL = re.compile(rf"\b({_PASSWORD_FUNCTIONS})(\s*[({{])(?:{_ARGUMENTS}[)}}])?[^\n]*")
_PASSWORD_FUNCTION_NAME = re.compile(_PASSWORD_FUNCTIONS)
_STRING = re.compile(r"""(\b[fF][rR]?)?("[^"\n]*"|'[^'\n]*')""")
_SETTING = re.compile(r"""(?i)(\b(?:pwd|password) *= *)(\{[^{}]+\}|[^\s;&"'{%$<][^\s;&"']*)""")
_SETTING_SUBSTRINGS = ("wd", "WD", "assword", "ASSWORD")
# A password that starts with {, $ or % is a placeholder, and one that starts with < is already masked.
_URL_PASSWORD = re.compile(r"""(://[^\s/:@"']*:)(?![{$<]|%[s(])[^\s/"']+@""")
_ANSI_COLOR = re.compile(r"\x1b\[[\d;]*m")
_ESCAPES = {"\n": r"\\\\?n", "\r": r"\\\\?r", "\t": r"\\\\?t", " ": r"\+", "'": r"""'"'"'|'\\''|&apos;"""}
_ESCAPES |= {"&": "&amp;", "<": "&lt;", ">": "&gt;", '"': '&quot;|""'}

# Pairs of a variable name and a string to mask, longest string first.
Secrets = tuple[tuple[str, str], ...]


def find_secrets(variables: Mapping[str, str]) -> Secrets:
    """Return the values of the `variables` whose names suggest a secret, and the passwords embedded in any value."""
    names_by_secret: dict[str, str] = {}
    for name, value in variables.items():
        # A log is masked line by line, so each line of a multi-line key is a secret too.
        candidates = [value, *map(str.strip, value.splitlines())] if SECRET_VARIABLE_NAME.search(name) else []
        secrets = [secret for secret in candidates if len(secret) >= MIN_SECRET_LENGTH]
        passwords = [value] if candidates and _PASSWORD_VARIABLE_NAME.search(name) else []
        if "@" in value or "=" in value:
            passwords += [unquote(match[1]) if match[1] else match[2] for match in EMBEDDED_PASSWORD.finditer(value)]
        secrets += [
            password
            for password in passwords
            if len(password) >= _MIN_PASSWORD_LENGTH and password.lower() not in _FLAG_VALUES
        ]
        names_by_secret |= dict.fromkeys(secrets, name)
    return tuple((names_by_secret[secret], secret) for secret in sorted(names_by_secret, key=len, reverse=True))


def mask_secrets(text: str, secrets: Secrets) -> str:
    """Return `text` (a log, an error, or a notebook's cell or output) with `secrets` and passwords masked.

    Each secret becomes `<NAME>`, also where it is URL-encoded or escaped for Python, JSON, HTML or a shell. The
    arguments of calls such as `login("ann", "...")` and the passwords in URLs and connection strings are removed.
    """
    text = _mask_literal_passwords(mask_variables(text, secrets))
    if not _PASSWORD_FUNCTION_NAME.search(text):
        return text
    # A notebook's traceback has ANSI color codes between a function name and its bracket.
    uncolored = _ANSI_COLOR.sub("", text)
    masked = _PASSWORD_CALL.sub(lambda call: _mask_arguments(call) if _is_code(call) else call[0], uncolored)
    return text if masked == uncolored else masked


def mask_variables(text: str, secrets: Secrets, label_format: str = "<{}>") -> str:
    """Return `text` with each of `secrets` replaced by its variable's name, formatted with `label_format`."""
    for name, secret in secrets:
        label = label_format.format(name)
        if _find_longest_token(secret) in text:
            text = _compile_secret_pattern(secret).sub(label.replace("\\", r"\\"), text)
        if len(secret) > _MIN_PREFIX_LENGTH and secret[:_MIN_PREFIX_LENGTH] in text:
            text = _mask_truncated_secret(text, secret, label)
    return text


def _mask_truncated_secret(text: str, secret: str, label: str) -> str:
    """Replace by `label` each beginning of `secret` in `text` that is followed by an ellipsis."""
    pattern = rf"{re.escape(secret[:_MIN_PREFIX_LENGTH])}.{{0,{len(secret)}}}?(?=\.\.\.|…)"
    return re.sub(pattern, lambda match: label if secret.startswith(match[0]) else match[0], text)


def mask_passwords(text: str) -> str:
    """Return the source code `text` without passwords, for an error or a listing. Line numbers are preserved."""
    return _PASSWORD_CALL.sub(_mask_arguments, _mask_literal_passwords(text))


def _mask_literal_passwords(text: str) -> str:
    """Mask the passwords in the URLs and connection strings of `text`.

    A connection string is recognized only inside quotes, because `password=x` is also valid code.
    """

    def mask_string_literal(string: re.Match[str]) -> str:
        return _SETTING.sub(lambda match: match[0] if string[1] and "{" in match[2] else f"{match[1]}...", string[0])

    text = _URL_PASSWORD.sub(r"\1...@", text) if "://" in text and "@" in text else text
    return (
        _STRING.sub(mask_string_literal, text)
        if "=" in text and any(substring in text for substring in _SETTING_SUBSTRINGS)
        else text
    )


def _mask_arguments(call: re.Match[str]) -> str:
    return f"{call[1]}{call[2].lstrip()}..." + "\n" * call[0].count("\n")


def _is_code(call: re.Match[str]) -> bool:
    """Return whether `call` has a literal argument, unlike log text such as "login (second try) failed"."""
    return len(call[2]) == 1 and any(quote in call[0] for quote in "\"'`")


@functools.lru_cache(maxsize=256)
def _find_longest_token(secret: str) -> str:
    """Return the longest alphanumeric run of `secret`. Every encoding contains it, so it is a cheap prefilter."""
    return max(re.findall("[A-Za-z0-9]+", secret), key=len, default="")


@functools.lru_cache(maxsize=256)
def _compile_secret_pattern(secret: str) -> re.Pattern[str]:
    pattern = "".join(map(_build_character_pattern, secret))
    if len(secret) < MIN_SECRET_LENGTH:
        # An escape sequence or a color code may end with a letter or a digit, and still precede a word.
        pattern = rf"(?:(?<!\w)|(?<=\\[nrt])|(?<=%[0-9A-Fa-f]{{2}})|(?<=[\[;]\dm)|(?<=[\[;]\d\dm)){pattern}(?!\w)"
    return re.compile(pattern)


def _build_character_pattern(character: str) -> str:
    """Return a regular expression that matches `character` escaped or unescaped, since encoders differ."""
    if character.isascii() and character.isalnum():
        return character
    utf8, utf16 = character.encode(errors="replace"), character.encode("utf-16-be", errors="replace")
    code_point = ord(character)
    forms = [
        "".join(f"%(?:25)?{byte:02x}" for byte in utf8),
        "".join(rf"\\\\?x{byte:02x}" for byte in utf8),
        "".join(rf"\\\\?u{unit}" for unit in utf16.hex(" ", 2).split()),
        rf"\\\\?[xu]0*{code_point:x}|&#x0*{code_point:x};|&#0*{code_point};",
        *filter(None, [_ESCAPES.get(character)]),
    ]
    return rf"(?:(?i:{'|'.join(forms)})|\\{{0,3}}{re.escape(character)})"
