"""Placeholders, tags and the other syntax of a string, through models that misbehave in known ways."""

import re
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyicumessageformat import Parser
from support.word_model import WORDS, backwards, rot13, sentences_of, translated, unchanged, word_by_word

pytestmark = pytest.mark.quick

COPIED = [
    *("https://example.org/a?b=1&c=d.html", "www.x.de", "a.b@c.org", "`a b`"),
    *("{name}", "{{ n }}", "${x}", "{day, date, long}", "{0:>10}", "$user", "$(ARG1)", "%PRODUCTNAME"),
    *("%s", "%1$d", "%.1lf", "%-08.3llx", "%*d", "%zu", "%(path)s", "%@", "%<PRIu64>", "%1"),
    *("/etc/app/config.yaml", "~/file", "C:\\Users\\dog", "file.txt", "--dry-run", "-v", "max_batch_size", "save()"),
    *(
        "<Enter>",
        "<file name>",
        "List<String>",
        "x<y",
        "<code>save the file</code>",
        "<codeph>red dog</codeph>",
        '<span translate="no">red dog</span>',
    ),
    *("\U0001f44d\U0001f3fd", "\u2603"),
]
COPIED += ["$t(the dog)", "{dir}/red/house", "C:\\Program Files\\My App\\read me.txt"]
TAGS = ["<b>", "</b>", '<a href="x. Y">', "</a>", "<br/>", "<1>", "</1>"]
MISBEHAVIOURS = [
    word_by_word,
    backwards,
    lambda *_: "nichts",
    lambda *_: "",
    lambda text, _: f"{text} {text}",
    lambda text, _: text[::-1],
    lambda text, _: f"100 % {{ <b> {text} %d X7 }}",
]


@pytest.mark.parametrize("code", COPIED)
def test_what_is_not_language_is_hidden_from_the_model_and_comes_through(code):
    assert translated(f"See the {code} file", rot13).text == f"Frr gur {code} svyr"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("See https://a.org/The.dog. The dog runs.", "siehe https://a.org/The.dog. der Hund rennt."),
        ("<p>The <b>red dog</b> runs.</p><p>See {cat}.</p>", "<p>der <b>rote Hund</b> rennt.</p><p>siehe {cat}.</p>"),
        ("See <a href='u' title='The dog'>%s</a> today", "siehe <a href='u' title='der Hund'>%s</a> heute"),
        ("The X1 dog {n}, 5% runs", "der X1 Hund {n}, 5% rennt"),
        ("![The red house](images/red-house.png)", "![der rote Haus](images/red-house.png)"),
        ("    - See the **dog**.", "    - siehe der **Hund**."),
        ("  The dog:  ", "  der Hund:  "),
        ("The dog.\tThe cat.", "der Hund.\tder Katze."),
        ("The dog.\\nThe cat.", "der Hund.\\nder Katze."),
        ("Save the &red file", "sichere der &rote Datei"),
        ("The dog<b>, the cat</b>", "der Hund<b>, der Katze</b>"),
        ("The dog<a href=x>, the cat</a>", "der Hund<a href=x>, der Katze</a>"),
        ("~Close the window", "~zu der Fenster"),
        ("The dog &amp; the cat", "der Hund &amp; der Katze"),
        ("<br/>", "<br/>"),
        ("See [http://a.b/c](http://a.b/c) today", "siehe [http://a.b/c](http://a.b/c) heute"),
        ("{0} The dog|[1,19] The cat|]19,Inf[ %n% files", "{0} der Hund|[1,19] der Katze|]19,Inf[ %n% Dateien"),
        ("See -file or -dog", "siehe -file or -dog"),
        ("Drag&drop the file", "Drag&drop der Datei"),
        ("See ~two files", "siehe ~two Dateien"),
        ("{n, plural, other {See '#' the # files}}", "{n, plural, other {siehe '#' der # Dateien}}"),
        ("{only}", "{only}"),
    ],
)
def test_markup_and_spacing_keep_their_places(line, expected):
    assert translated(line).text == expected


@pytest.mark.parametrize(
    "line",
    [
        "If a < b and c > d, it is true.",
        "The value must be <10 and >5.",
        "Tom & Jerry work in R&D at AT&T.",
        "The price is $1,234.56, or 15% off, until 12/31/2026.",
        "100% sure that it is done.",
        "He [the mayor] said yes and/or no.",
    ],
)
def test_prose_that_looks_like_syntax_goes_to_the_model_as_it_is(line):
    assert sentences_of(line) == [line]


def test_comparisons_that_look_like_a_tag_are_text():
    assert translated("See x<y and the y>z", rot13).text == "Frr x<y naq gur y>z"


def test_a_block_ends_a_sentence():
    assert sentences_of("<ul><li>Red house</li><li>Old car</li></ul><td>Name</td>") == ["Red house", "Old car", "Name"]
    assert sentences_of("<a><b>Home</b></a><a><b>News</b></a>") == ["Home", "News"]
    assert sentences_of("<a>Home</a> <a>Red house</a>") == ["Home", "Red house"]
    assert sentences_of("Ask <b>Ann</b> <b>Lee</b>")[0] == "Ask Ann Lee"
    assert sentences_of("No files|One file | Many files") == ["No files", "One file", "Many files"]
    assert sentences_of("Open %s/new/house") == ["Open X1"]


def test_tags_follow_their_words_when_the_order_changes():
    line = "<i>today</i> the <b>red <u>dog</u></b> runs"
    assert translated(line, backwards).text == "rennt <b><u>Hund</u> rote</b> der <i>heute</i>"


def test_punctuation_that_the_model_adds_stays_outside_an_element():
    assert translated("See <b>dog</b>", lambda *_: 'siehe "Hund".').text == 'siehe "<b>Hund</b>".'


def test_a_label_that_the_model_translates_only_by_itself_gets_that_translation():
    def answer(text, _):
        return word_by_word(text) if len(text.split()) < 3 else text.replace("See", "siehe")

    assert translated("See <b>Red House</b> <i>Acme</i> now", answer).text == "siehe <b>rote Haus</b> <i>Acme</i> now"


def test_a_word_in_a_script_that_the_model_lacks_is_copied():
    assert sentences_of("The word 中国 is short") == ["The word X1 is short"]
    assert sentences_of("中国 中国 is") == ["中国 中国 is"]


def test_no_element_is_emptied_by_a_short_translation():
    result = translated("The <b>red</b> <i>dog</i> <u>runs</u>", lambda *_: "Wau")
    assert result.text == "Wau <b>Wau</b> <i>Wau</i> <u>Wau</u>"
    assert result.faults == ["placeholders"]


def test_each_branch_of_an_icu_message_is_translated():
    message = "See {n, plural, offset:1 =0 {the dog} one {# file} other {{who, select, x {# files} other {the cat}}}}"
    expected = (
        "siehe {n, plural, offset:1 =0 {der Hund} one {# Datei} other {{who, select, x {# Dateien} other {der Katze}}}}"
    )
    assert translated(message).text == expected


def test_an_apostrophe_of_the_models_does_not_quote_an_argument():
    assert translated("Open the {name}", lambda *_: "Ouvrir l'X1").text == "Ouvrir l\u2019{name}"


def test_arguments_without_numbers_keep_their_order_and_named_ones_may_move():
    assert re.findall("%.", translated("See the %s dog and the %d files", backwards).text) == ["%s", "%d"]
    assert translated("See {a} the {b}", backwards).text == "{b} der {a} siehe"
    assert translated("See %1$s the %2$d", backwards).text == "%2$d der %1$s siehe"


def test_a_later_translation_of_the_beam_serves_if_it_has_the_placeholders_right():
    result = translated("Move %s to %s", lambda *_: ["X2 aus X1", "nach X2", "X1 nach X2"])
    assert (result.text, result.faults) == ("%s nach %s", [])


def test_a_percent_sign_of_the_models_is_escaped_in_a_format_string():
    assert translated("%d percent done", lambda *_: "X1 % fertig").text % 5 == "5 % fertig"


@settings(max_examples=300)
@given(st.lists(st.sampled_from([*WORDS, *COPIED, *TAGS, ".", "The"]), max_size=12), st.sampled_from(MISBEHAVIOURS))
def test_no_model_can_lose_or_double_any_syntax(words, answer):
    line = " ".join(words)
    found = translated(line, answer).text
    for each in [*COPIED, *TAGS]:
        assert found.count(each) == line.count(each)
    assert not re.search(r"X[1-6]", found)


def _syntax_of(nodes):
    """The arguments of a parsed ICU message, each with its branches."""
    return Counter(
        (
            node["name"],
            node.get("type"),
            frozenset(
                (case, frozenset(_syntax_of(branch).items())) for case, branch in node.get("options", {}).items()
            ),
        )
        for node in nodes
        if isinstance(node, dict)
    )


@settings(max_examples=200)
@given(st.lists(st.sampled_from(["X1", "X2", "Hund", " ", "{", "}", "'", "#", "''", ","]), max_size=8))
def test_no_model_can_break_an_icu_message(pieces):
    message = "The {who} has {n, plural, one {# file of {who}} other {# red files}} on {day, date, long}."
    found = translated(message, lambda text, _: "".join(pieces) if len(pieces) % 2 else f"{text}{''.join(pieces)}").text
    assert _syntax_of(Parser().parse(found)) == _syntax_of(Parser().parse(message))


@settings(max_examples=300)
@given(st.text(st.sampled_from("ab X1.%sd{}<>/*_[]()&;#`\\n\t-$:'\"\ufdd0\ufffc"), max_size=30))
def test_any_line_comes_back_from_a_model_that_copies(line):
    assert translated(line, unchanged).text == (line if line.strip() else "")
