"""String hashes, and hexadecimal, Base64 and radix conversions."""

import base64
import hashlib
import hmac
import re
import zlib

from jobdsl.errors import Error
from jobdsl.library.broadcasting import elementwise
from jobdsl.library.numeric.operands import require_choice, require_in_range
from jobdsl.library.text.vectorize import Text, map_text, map_text_pairs
from jobdsl.values import BLOB, INT, STRING, UUID, Type, Value, Vector, make_scalar
from jobdsl.values.arguments import as_int
from jobdsl.values.registry import builtin

_DIGESTS = ("sha256", "sha1", "sha224", "sha384", "sha512", "md5")
_DIGITS = "0123456789abcdef"


@builtin(elementwise=True)
def md5(x: Value) -> Value:
    """Return the MD5 hash of the UTF-8 string X as 32 hexadecimal digits."""
    return map_text(x, lambda text: hashlib.md5(text.encode(), usedforsecurity=False).hexdigest())


@builtin(elementwise=True)
def crc32(str: Value, cksum: Value = 0) -> Value:
    """Return the CRC-32 of the UTF-8 string str as an INT, continuing from the checksum cksum."""

    def compute_checksum(text: Text, initial_checksum: Value) -> int:
        return (zlib.crc32(text.encode(), as_int(initial_checksum, "cksum") % 2**32) + 2**31) % 2**32 - 2**31

    return map_text_pairs(str, cksum, compute_checksum, INT)


@builtin("hmac")
def hmac_(key: str, message: str, digest: str = "sha256") -> str:
    """Return the HMAC of message with key, in hexadecimal."""
    return hmac.digest(key.encode(), message.encode(), require_choice(_DIGESTS, digest, "digest")).hex()


@builtin("hex")
@elementwise
def hex_(x: Vector, reverse: bool = False) -> Vector:
    """Return the bytes of the number X in hexadecimal, most significant first unless reverse is true."""
    if x.type is UUID:
        items = [bytes.fromhex(text.replace("-", "") or "0" * 32) for text in x.data]
    elif x.type.is_numeric:
        items = x.data.astype(x.type.dtype.newbyteorder(">")).view(f"V{x.data.itemsize}").tolist()
    else:
        raise Error(f"X must contain numbers, not {x.type} values.")
    return Vector.from_items(STRING, [(item[::-1] if reverse else item).hex() for item in items])


@builtin(elementwise=True)
def base64_encode(x: Value) -> Value:
    """Encode the UTF-8 string X as Base64."""
    return map_text(x, lambda text: base64.b64encode(text.encode()).decode())


@builtin(elementwise=True)
def base64_decode(x: Value) -> Value:
    """Decode the Base64 string X. The decoded bytes must be valid UTF-8."""

    def decode_string(text: str) -> str:
        try:
            return base64.b64decode("".join(text.split()), validate=True).decode()
        except ValueError:
            raise Error("X must be the Base64 of UTF-8 text.") from None

    return map_text(x, decode_string, type=BLOB)


@builtin("parseInteger", "parseInt", elementwise=True)
def parse_integer(x: Value, type: Type, radix: int = 10) -> Value:
    """Parse the integer at the start of the string X, in a radix from 2 to 16."""
    require_in_range(2, 16, radix, "radix")
    if not type.is_integral:
        raise Error(f"type must be CHAR, SHORT, INT or LONG, not {type}.")
    prefix = "(0x)?" if radix == 16 else ""
    pattern = re.compile(rf"\s*[-+]?{prefix}[{_DIGITS[:radix]}]+", re.IGNORECASE)

    def parse_string(text: str) -> int:
        if not text.strip():
            return type.null
        if not (match := pattern.match(text)) or abs(number := int(match[0], radix)) >= -type.null:
            raise Error(f"'{text[:40]}' is not a valid {type} in radix {radix}.")
        return number

    return make_scalar(type, parse_string(x)) if isinstance(x, str) else map_text(x, parse_string, type=type)
