"""Each format: what is translated, what stays, and that no model can break a file."""

import gettext
import io
import subprocess
from functools import cache

import polib
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.structures import structure_of
from support.word_model import backwards, rot13, translated_document, unchanged, word_by_word

from manyheads import UserError
from manyheads.documents.formats.choice import FORMATS

pytestmark = pytest.mark.quick

# In each document, [[a|b]] is a in the source, and b in its translation word by word.
DOCUMENTS = {
    "markdown": """\
---
title: [[The dog|der Hund]]
layout: house
---
# [[The red house|der rote Haus]]

[[See the|siehe der]] **[[red dog|rote Hund]]** and [[[the cat|der Katze]]](the/cat.md "[[The cat|der Katze]]").
[[The dog runs|der Hund rennt]]
[[today|heute]], `the dog` <kbd>Save</kbd> and ![[[the house|der Haus]]](house.png).

[[The cat|der Katze]]
-------

- [[Save|sichere]] _[[the file|der Datei]]_.
    - [[[the house]|[der Haus][the house]]]
1. [[Close|zu]] <https://the.dog/runs>

> [[The dog|der Hund]]
> [[runs|rennt]].

```sh
echo "The house is red"
```

| [[Dog|Hund]] | [[Cat|Katze]] |
|---|---|
| `dog` | [[The file|der Datei]] |

    the indented dog

<p align="center">[[The cat|der Katze]]</p>

[the house]: https://house.example
""",
    "html": """\
<!DOCTYPE html>
<html lang="[[en|de]]"><head><meta charset="utf-8"><title>[[The dog|der Hund]]</title>
<style>p { color: red }</style></head>
<body><h1 id="dog" class="red">[[The red house|der rote Haus]]</h1>
<p title="[[Save the file|sichere der Datei]]">[[See|siehe]] <b>[[the dog|der Hund]]</b> &amp; <a href="/the/cat">[[the
cat|der
Katze]]</a>, <code>the file</code> <img src=dog.png alt='[[The dog|der Hund]]'> [[today|heute]].
<ul><li>[[Red house|rote Haus]]<li>[[Cat|Katze]]<br>[[Dog|Hund]]</ul>
<pre>the <b>dog</b></pre><!-- the dog -->
<script>if (a < b) { say("The house is red"); }</script>
<div translate="no"><p>The house.</p></div>
<table><tr><td>[[File|Datei]]</td><td>[[Window|Fenster]]</td></tr></table>
</body></html>
""",
    "xliff": """\
<?xml version="1.0" encoding="UTF-8"?>
<xliff version="1.2" xmlns="urn:oasis:names:tc:xliff:document:1.2"><file source-language="en"[[| target-language="de"]]>
<body><trans-unit id="the.dog">
  <source>The dog &amp; {cat}.</source>[[|
  <target>der Hund &amp; {cat}.</target>]]
  <note>The dog</note>
</trans-unit>
<trans-unit id="2"><source>See <x id="1"/> the <g id="2">red dog</g></source>\
<target state="[[new"/>|needs-review-translation">siehe <x id="1"/> der <g id="2">rote Hund</g></target>]]</trans-unit>
<trans-unit id="3"><source>The window.</source><target>Das Fenster, the end.</target></trans-unit>
<group translate="no"><trans-unit id="4"><source>The house</source></trans-unit></group>
</body></file></xliff>
""",
    "po": r"""# The dog's catalogue.
msgid ""
msgstr ""
"Content-Type: text/plain; charset=UTF-8\n"
"Plural-Forms: nplurals=2; plural=(n != 1);\n"[[|
"Language: de\n"]]

#. The dog
#: dog.c:1
msgctxt "the menu"
msgid "Save the \"file\"\n"
msgstr "[[|sichere der \"Datei\"\n]]"

#, c-format
msgid "See %d file, %s"
msgid_plural "See %d files, %s"
msgstr[0] "[[|siehe %d Datei, %s]]"
msgstr[1] "[[|siehe %d Dateien, %s]]"

#, python-brace-format
msgid "The {dog} runs"
msgstr "[[|der {dog} rennt]]"

#, python-format
msgid "The %(dog)s runs 5%% today"
msgstr "[[|der %(dog)s rennt 5%% heute]]"

msgid "The window"
msgstr "Das Fenster, the end"

#~ msgid "The cat"
#~ msgstr ""
""",
    "json": """\
{
  "the dog": "[[The dog|der Hund]]",   "count": 1.50, "on": true,
  "nested": {"id": "dog", "list": ["[[The \\"cat\\"|der \\"Katze\\"]]", null, "[[See|siehe]] {dog}\\n[[today|heute]]"]},
  "@the dog": {"description": "The dog"}
}
""",
    "srt": """\
1
00:00:01,000 --> 00:00:02,000
[[The red dog|der rote Hund]]

2
00:00:02,000 --> 00:00:03,500
[[runs today|rennt heute]].

3
00:00:04,000 --> 00:00:05,000
- <i>[[See the cat|siehe der Katze]].</i>
- [[The house|der Haus]].
""",
    "vtt": """\
WEBVTT The dog

NOTE The dog runs.

dog
00:00:01.000 --> 00:00:02.000 align:start
<v The Dog>[[The cat|der Katze]] &amp; <b>[[the house|der Haus]]</b>.

00:00:03.000 --> 00:00:04.000
[[The dog|der Hund]]
[[runs|rennt]].
""",
    "csv": 'id,en[[|,de]]\n007,"The dog, the ""cat"""[[|,"der Hund, der ""Katze"""]]\n'
    '2,"The house.\nThe file"[[|,"der Haus.\nder Datei"]]\n3,[[|,]]\n4,See %s[[|,siehe %s]]\n',
    "tsv": "id\ten[[|\tde]]\nthe.dog\tThe <b>dog</b>, {n}[[|\tder <b>Hund</b>, {n}]]\n2\tThe cat[[|\tder Katze]]\n",
    "jsonl": '{"id": 1.50, "en": "The dog"[[|, "de": "der Hund"]]}\n{"en":"See\\t%s"[[|, "de": "siehe\\t%s"]]}\n',
}
SYNTAX = ["X1", "X2", "Hund", "der", " ", " ", ".", "1.", "-->", "</b>", "<b>", "<!--", "]]>", "&amp;", "%s", "%", "\n"]
SYNTAX += [*"<>&\"'`*_[]()!#|\\{}=-+~:,;\t\x00", "](x)", "```", "---", "[the house]", "</script>", "\u2028"]


@cache
def sides_of(format):
    source, translation = "", ""
    for piece in DOCUMENTS[format].replace("[[[the house]|[der Haus][the house]]]", "[[\0]]").split("]]"):
        before, found, pair = piece.rpartition("[[")
        one, _, other = pair.replace("\0", "[the house]|[der Haus][the house]").partition("|")
        source += before + one if found else pair
        translation += before + other if found else pair
    return source, translation


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("newline", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8"), ("\n", "utf-8-sig"), ("\r\n", "utf-16")]
)
def test_a_file_comes_back_with_its_text_translated_and_all_else_as_it_was(format, newline, encoding):
    source, expected = (text.replace("\n", newline) for text in sides_of(format))
    expected = expected.replace("Haus.\r\nder Datei", "Haus.\nder Datei")  # within a cell, as Excel has it
    mark = "" if encoding == "utf-8" or format == "po" else "\ufeff"  # gettext refuses one
    assert translated_document(source.encode(encoding), format) == mark + expected


@pytest.mark.parametrize("format", FORMATS)
@settings(max_examples=60)
@given(st.lists(st.lists(st.sampled_from(SYNTAX), max_size=6), min_size=2, max_size=2), st.integers(0, 3))
def test_no_model_can_break_a_files_structure(format, noise, way):
    before, after = map("".join, noise)
    answers = [
        lambda *_: before + after,
        lambda text, _: before + text + after,
        lambda text, _: (before or " ").join(backwards(text).split()) + after,
        lambda text, _: before + text[: len(text) // 2] + after,
    ]
    source, _ = sides_of(format)
    assert structure_of(translated_document(source, format, answers[way]), format) == structure_of(source, format)


@pytest.mark.parametrize("format", ["markdown", "html", "json", "srt", "vtt"])
@given(st.data())
def test_a_file_that_is_cut_or_spoilt_comes_back_from_a_model_that_copies_or_is_refused(format, data):
    source = sides_of(format)[0].replace('<meta charset="utf-8">', "")  # which would be mended
    start = data.draw(st.integers(1, len(source)))
    stop = start + data.draw(st.integers(0, 40))
    spoilt = source[:start] + data.draw(st.sampled_from(SYNTAX)).strip("\0") + source[stop:]
    try:
        assert translated_document(spoilt, format, unchanged, languages=(None, None)) == spoilt
        translated_document(spoilt, format, rot13)
    except UserError as error:
        assert format not in ("markdown", "html") and "document." in str(error)


@pytest.mark.parametrize("format", ["markdown", "html", "po", "srt", "vtt", "tsv"])
def test_a_return_alone_ends_a_line_too(format):
    source, expected = (text.replace("\n", "\r") for text in sides_of(format))
    assert translated_document(source, format) == expected


@pytest.mark.parametrize(
    ("format", "document"),
    [
        ("markdown", "Dog.\n\n---\n## Dog\n\nDog.\n\n---\n"),
        ("markdown", '!!! note "dog"\n\n    Dog.\n\n        dog\n\n=== "dog"\n    Dog\n\n:::tip dog\nDog\n:::\n'),
        ("markdown", "[Dog](a){ .dog } ![Dog](a){: dog=1}"),
        ("markdown", "::: a.dog\n    dog: 1\n\nDog\n\n{% highlight c %}\ndog\n\ndog\n{% endhighlight %}\nDog"),
        ("markdown", "import dog from 'dog';\n\nDog \\(dog + b\\), $dog$"),
        ("html", "<p>{% if dog > 1 %}Dog{% endif %} Dog {{ dog && b }}</p><a title=\"{{ _('dog') }}\">Dog</a>"),
        ("html", '<?php if ($a > $b) echo "<p>dog"; ?>Dog<% if dog %>Dog <%= dog %>'),
        ("html", "<span translate=no class=a/>dog</span> Dog"),
        (
            "json",
            '{"a": {"message": "Dog", "description": "Dog"}, "b": {"defaultMessage": "Dog", "description": "dog"}}',
        ),
    ],
)
def test_what_site_generators_and_templates_add_is_kept(format, document):
    assert translated_document(document, format) == document.replace("Dog", "Hund")


def test_odd_but_harmless_input_is_translated():
    assert (
        "Hund"
        in translated_document("It is $5 a dog or 50$ a cat. It is $6 per dog or 60$.", "markdown").split("$6")[1]
    )
    assert translated_document(f"<p>Dog &#{'1' * 5000};", "html") == "<p>Hund \ufffd"
    assert translated_document('---\ntitle: "\\ud800 dog"\n---\nDog', "markdown").endswith("---\nHund")
    assert translated_document("en\nminus 5\n", "csv", lambda *_: "-5 Grad") == "en,de\nminus 5,-5 Grad\n"


def catalogue_of(po):
    compiled = subprocess.run(["msgfmt", "--check", "-o", "-", "-"], input=po.encode(), capture_output=True, check=True)
    return gettext.GNUTranslations(io.BytesIO(compiled.stdout))


def test_arguments_are_numbered_where_the_catalogues_language_allows():
    po = '#, c-format\nmsgid "See %s the %*d files"\nmsgstr ""\n\n#, python-format\nmsgid "See %s the %d"\nmsgstr ""\n'
    catalogue = catalogue_of(translated_document(po, "po", backwards))
    assert catalogue.gettext("See %s the %*d files") == "Dateien %3$*2$d der %1$s siehe"
    assert "5" in catalogue.gettext("See %s the %d") % ("dog", 5)


def test_a_template_gets_its_languages_plural_forms():
    header = 'msgid ""\nmsgstr ""\n"Language: \\n"\n"Content-Type: text/plain; charset=CHARSET\\n"\n'
    header += '"Plural-Forms: nplurals=INTEGER; plural=EXPRESSION;\\n"\n\n'
    entry = '#, c-format\nmsgid "%d file"\nmsgid_plural "%d files"\nmsgstr[0] ""\nmsgstr[1] ""\n'
    po = translated_document(header + entry, "po", languages=("en", "ru"))
    assert polib.pofile(po).metadata["Language"] == "ru"
    counted = [catalogue_of(po).ngettext("%d file", "%d files", count) % count for count in (1, 3, 5, 21)]
    assert counted == ["1 Datei", "3 Dateien", "5 Dateien", "21 Datei"]


def test_version_2_of_xliff_gets_its_targets():
    start = '<xliff xmlns="urn:oasis:names:tc:xliff:document:2.0" version="2.0" srcLang="en" trgLang="de"><file id="f">'
    source = '<unit id="1"><segment><source>The <pc id="1">dog</pc> <ph id="2"/></source>'
    end = "</segment></unit></file></xliff>"
    target = '<target>der <pc id="1">Hund</pc> <ph id="2"/></target>'
    assert translated_document(start + source + end, "xliff") == start + source + target + end


def test_a_page_in_another_encoding_says_that_it_is_now_in_utf_8():
    page = '<meta charset="iso-8859-1"><p>The café</p>'.encode("latin-1")
    assert translated_document(page, "html", encoding="latin-1") == '<meta charset="utf-8"><p>der café</p>'


def test_a_sentence_that_runs_over_cues_is_given_whole():
    seen = []
    translated_document(sides_of("srt")[0], "srt", lambda text, _: seen.append(text) or word_by_word(text))
    assert seen == ["The red dog runs today.", "See the cat.", "The house."]
    seen.clear()
    late = sides_of("srt")[0].replace("00:00:02,000 --> 00:00:03,500", "00:10:02,000 --> 00:10:03,500")
    translated_document(late, "srt", lambda text, _: seen.append(text) or text)
    assert seen[:2] == ["The red dog", "runs today."]


def test_a_column_or_a_key_can_be_named():
    assert translated_document("a;b\nThe dog;The cat\n", "csv", columns=["b"]) == "a;b;de\nThe dog;The cat;der Katze\n"
    records = '[{"a": "The dog", "b": "The cat"}]'
    assert translated_document(records, "json", columns=["b"]) == '[{"a": "The dog", "b": "der Katze"}]'


def test_a_translation_does_not_become_a_formula():
    assert translated_document("en\nThe dog\n", "csv", lambda *_: "=SUM(A1)") == "en,de\nThe dog,SUM(A1)\n"


@pytest.mark.parametrize(
    ("format", "content", "message"),
    [
        ("po", 'msgid ""\nmsgstr "Language: fr\\n"\n', "for translations into fr, and this one is into de"),
        ("po", 'msgid "a"\nmsgstr "b\n', "line 2"),
        ("xliff", '<xliff><file source-language="ja"/></xliff>', "for translations from ja"),
        ("xliff", "<xliff>\n<file></xliff>", "line 2: cannot be read as XML"),
        ("xliff", '<!DOCTYPE x [<!ENTITY a "b">]><xliff/>', "entity a is not expanded"),
        ("json", '{"a": "b",\n}', "line 2: this is not JSON"),
        ("json", '[{"en": "The dog", "fr": "Le chien"}]', "give --column en"),
        ("srt", "1\n00:00:01,000 -> 00:00:02,000\nThe dog\n", "line"),
        ("csv", "en,fr\nThe dog,a\nThe cat,b,c\n", "line 3"),
    ],
)
def test_a_file_that_cannot_be_right_is_refused_with_its_cause(format, content, message):
    with pytest.raises(UserError, match=message):
        translated_document(content, format)
