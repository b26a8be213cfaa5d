import html
import json
import shlex
from urllib.parse import quote, quote_plus

import pytest
import requests

from jobdsl.redaction import find_secrets, mask_passwords, mask_secrets

SECRET = "p@ss/wo rd+é&'x\"\\<😀>=42"
ENCODERS = [
    *(str, repr, ascii, json.dumps, html.escape, shlex.quote, quote, quote_plus, requests.utils.requote_uri),
    lambda text: quote(quote(text, safe="")),
    lambda text: quote(text).lower(),
    lambda text: repr(text.encode()),
    lambda text: repr(json.dumps(text)),
    lambda text: json.dumps(text).replace("/", "\\/"),
]


@pytest.mark.parametrize("encode", ENCODERS)
def test_a_secret_is_masked_however_it_is_encoded(encode):
    masked = mask_secrets(f"401 for {encode(SECRET)}!", find_secrets({"API_TOKEN": SECRET}))
    assert masked.translate(dict.fromkeys(b"'\"b")) == "401 for <API_TOKEN>!"


def test_the_password_of_an_address_and_each_line_of_a_key_are_secrets():
    variables = {"DB": "postgres://ann:s3cr%40t!@db/x", "ODBC": "Uid=a;Pwd=hunter22;", "SSH_KEY": "AAAAB3Nz\nC1yc2EAA"}
    assert (
        mask_secrets("s3cr@t! s3cr%40t! hunter22 C1yc2EAA db", find_secrets(variables))
        == "<DB> <DB> <ODBC> <SSH_KEY> db"
    )


def test_ordinary_text_is_left_alone():
    text = "\x1b[31mlogin (second try) failed for 'ann'\x1b[0m, login(user) in production"
    assert mask_secrets(text, find_secrets({"STAGE": "production", "KEY": "ann"})) == text


def test_a_password_is_masked_in_a_coloured_traceback():
    assert mask_secrets("s.\x1b[43mlogin\x1b[49m(\x1b[33m'ann'\x1b[39m, 'hunter2')\nnext", ()) == "s.login(...\nnext"


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ('conn = "Driver=x;Pwd=hunter22;Uid=a"', 'conn = "Driver=x;Pwd=...;Uid=a"'),
        ("query('Dsn=a;Password = {p;w}', sql)", "query('Dsn=a;Password = ...', sql)"),
        ("cannot reach mysql://ann:p@ss@db:3306/x", "cannot reach mysql://ann:...@db:3306/x"),
        ('odbc::connect("Dsn=a")', "odbc::connect(..."),
        (
            'f("a", password=getEnv("X"), pwd=pw); g("Pwd=" + pw, f"Pwd={pw};", f"a://{u}:{pw}@h", "http://h:80/a@b")',
            None,
        ),
    ],
)
def test_a_written_password_is_masked_and_code_is_not(text, masked):
    assert mask_secrets(text, ()) == mask_passwords(text) == (masked or text)


def test_a_short_password_is_masked_only_as_a_whole_word():
    secrets = find_secrets({"DB_PASSWORD": "tiger", "DB": "postgres://ann:k9x2@db", "SORT_KEY": "date"})
    text = "tiger, tigers, a_tiger, 'x\\ntiger', ann%3Ak9x2%40db, date"
    assert mask_secrets(text, secrets) == "<DB_PASSWORD>, tigers, a_tiger, 'x\\n<DB_PASSWORD>', ann%3A<DB>%40db, date"


def test_a_flag_is_not_a_short_password():
    assert find_secrets({"ASK_PASSWORD": "false", "TOKENIZERS_PARALLELISM": "true"}) == ()


def test_a_secret_that_a_preview_has_truncated_is_masked():
    secrets = find_secrets({"API_TOKEN": "sk-0123456789abcdefghijklmnop"})
    assert mask_secrets("sk-0123456789abcdef... sk-0123456789zz...", secrets) == "<API_TOKEN>... sk-0123456789zz..."
