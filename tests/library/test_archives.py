import zipfile
from pathlib import Path

import pytest

from jobdsl.errors import Error
from jobdsl.lang import Interpreter
from jobdsl.library.storage import archives
from jobdsl.values.context import Context


@pytest.fixture
def unzip(tmp_path, monkeypatch):
    """A function that archives `entries` as a.zip, and runs `source`."""
    monkeypatch.chdir(tmp_path)

    def unzip(entries, source='zip::unzip("a.zip", "out")'):
        with zipfile.ZipFile("a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            for name, text in entries.items():
                archive.writestr(name, text)
        return Interpreter(Context(home=tmp_path / "home")).run(source)

    return unzip


def test_files_are_extracted_and_passed_to_the_callback(unzip):
    entries = {"day/": "", "day/é.csv": "px\n1\n", "b.csv": "px\n2\n"}
    assert list(unzip(entries)) == [str(Path("out", name).resolve()) for name in ("day/é.csv", "b.csv")]
    source = """loadPlugin("zip"); t = table(1:0, [`px], [INT])
        def load(mutable t, path) { t.append!(loadText(path)) }
        zip::unzip("a.zip", , load{t}); t.px"""
    assert list(unzip(entries, source)) == [1, 2]
    assert Path("b.csv").read_text() == "px\n2\n"


@pytest.mark.parametrize("name", ["../other/x", "day/../../other/x", "..\\other\\x", "{other}/x", "link/x"])
def test_an_entry_outside_the_output_directory_is_refused(unzip, tmp_path, name):
    (other := tmp_path / "other").mkdir()
    Path("out").mkdir()
    Path("out/link").symlink_to(other)
    with pytest.raises(Error, match="is outside"):
        unzip({"first": "1", name.format(other=other): "2"})
    assert not list(other.iterdir())
    assert not Path("out/first").exists()


@pytest.mark.parametrize(("limit", "message"), [("MAX_EXPANDED_BYTES", "to 6 bytes"), ("MAX_ENTRY_COUNT", "3 entries")])
def test_an_archive_past_a_limit_is_refused(unzip, monkeypatch, limit, message):
    monkeypatch.setattr(archives, limit, 2)
    with pytest.raises(Error, match=message):
        unzip(dict.fromkeys("abc", "12"))
    assert not Path("out").exists()


def test_a_file_that_is_no_archive_is_named(unzip):
    with pytest.raises(Error, match=r"Cannot extract b\.zip: File is not a zip file"):
        unzip({}, 'saveTextFile("text", "b.zip"); zip::unzip("b.zip")')
