"""Real files, from the packages that the tests need, through models that copy, change every word, and reverse."""

import shutil
import subprocess
import sysconfig
from pathlib import Path

import polib
import pytest
from support.structures import structure_of
from support.word_model import rot13, translated_document, unchanged

NO_LANGUAGES = (None, None)
LIBRARIES = Path(sysconfig.get_path("purelib"))


def reversed_rot13(text, _):
    return " ".join(rot13(text).split()[::-1])


def some_files(folders, pattern, count):
    """Files of some kilobytes, spread evenly over all that there are."""
    found = sorted(path for folder in folders for path in Path(folder).rglob(pattern) if path.is_file())
    found = [path for path in found if 2_000 < path.stat().st_size < 15_000]
    assert len(found) >= 3
    return found[:: max(len(found) // count, 1)]


@pytest.mark.parametrize(("format", "pattern"), [("markdown", "*.md"), ("html", "*.html")])
def test_documents_come_back_whole(format, pattern):
    changed = 0
    for path in some_files([LIBRARIES, "/usr/share/doc"], pattern, 12):
        text = path.read_bytes().decode(errors="replace")
        if "charset" not in text and "encoding=" not in text:  # which is made to say UTF-8
            assert translated_document(text, format, unchanged, NO_LANGUAGES) == text, path
        translation = translated_document(text, format, reversed_rot13, NO_LANGUAGES)
        assert structure_of(translation, format) == structure_of(text, format), path
        changed += translation != text
    assert changed >= 3


@pytest.mark.parametrize("package", ["gettext-tools", "gettext-runtime"])
def test_gettext_accepts_the_translation_of_its_own_messages(package):
    compiled = Path(f"/usr/share/locale/de/LC_MESSAGES/{package}.mo")
    if not (shutil.which("msgunfmt") and compiled.exists()):
        pytest.skip("gettext and its German messages are not installed")
    template = polib.pofile(subprocess.run(["msgunfmt", compiled], capture_output=True, text=True, check=True).stdout)
    for entry in template:  # a compiled catalogue has no flags
        entry.flags = ["c-format"] if any(f"%{letter}" in entry.msgid for letter in "sdu") else []
        entry.flags *= "%" not in entry.msgid.replace("%s", "").replace("%d", "").replace("%u", "")
    finished = str(template)
    assert translated_document(finished, "po", rot13) == finished
    for entry in template:
        entry.msgstr = ""
        entry.msgstr_plural = dict.fromkeys(entry.msgstr_plural, "")

    copied = polib.pofile(translated_document(str(template), "po", unchanged))
    assert [entry.msgstr or entry.msgstr_plural[0] for entry in copied] == [entry.msgid for entry in template]
    translation = translated_document(str(template), "po", reversed_rot13)
    assert structure_of(translation, "po") == structure_of(finished, "po")
    assert sum(entry.msgstr == entry.msgid for entry in polib.pofile(translation)) < len(template) / 20
