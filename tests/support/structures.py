"""What other libraries' parsers find in a document, but for its words. A translation must have the same."""

import csv
import io
import json
import re
import subprocess
from collections import Counter

import html5lib
import polib
import srt
import webvtt
import yaml
from lxml import etree
from markdown_it import MarkdownIt

_SHOWN = {"alt", "title", "placeholder", "label", "aria-label", "aria-description", "content", "value", "lang"}
_SHOWN |= {"xml:lang", "{http://www.w3.org/XML/1998/namespace}lang", "charset"}
_INLINE = {"a", "b", "i", "em", "strong", "span", "u", "cite", "sup", "sub", "small", "font", "abbr", "acronym"}
_AS_HTML = {"em_open": "<em>", "em_close": "</em>", "strong_open": "<strong>", "strong_close": "</strong>"}
_AS_HTML |= {"s_open": "<del>", "s_close": "</del>"}


def of_markdown(text):
    """Its blocks in order, each with its code and the count of each of its inline elements."""
    keys = None
    if head := re.match(r"(?s)\ufeff?---\r?\n(.*?)\n---\r?\n", text):
        keys = list(yaml.safe_load(head[1]))
        text = text[head.end() :]
    blocks = []
    for token in MarkdownIt().enable(["table", "strikethrough"]).parse(text.removeprefix("\ufeff")):
        inline = Counter()
        for child in token.children or ():
            if child.type == "html_inline":
                inline[re.sub(r"\s.*", "", child.content, flags=re.S)] += 1
            elif child.type != "text":
                code = child.content if child.type == "code_inline" else ""
                inline[_AS_HTML.get(child.type) or (child.type, child.attrGet("href"), child.attrGet("src"), code)] += 1
        blocks.append((token.type, token.tag, token.content if token.type in ("fence", "code_block") else "", inline))
    return keys, blocks


def of_html(text):
    """Each element with the blocks that it lies in and its other attributes, and the text of those that hold code."""
    found = Counter()

    def visit(element, path):
        attributes = frozenset(item for item in element.items() if item[0] not in _SHOWN)
        is_kept = element.tag in ("script", "style", "pre", "code") or element.get("translate") == "no"
        found[path, str(element.tag), attributes, "".join(element.itertext()) if is_kept else None] += 1
        for child in element:
            visit(child, path if element.tag in _INLINE else (*path, element.tag))

    visit(html5lib.parse(text.removeprefix("\ufeff"), namespaceHTMLElements=False), ())
    return found


def of_xliff(text):
    """Each source as it is written, and the inline codes of its target, or of itself if it has none."""
    found = []
    for source in etree.fromstring(text.encode()).iter("{*}source"):
        target = source.getparent().find("{*}target")
        shown = source if target is None or not (len(target) or target.text) else target
        codes = Counter((code.tag, frozenset(code.items())) for code in shown.iterdescendants())
        found.append((dict(source.getparent().items()), etree.tostring(source, with_tail=False), codes))
    return found


def of_po(text):
    """Its entries, once gettext's own checks have passed."""
    checked = subprocess.run(["msgfmt", "--check", "-o", "/dev/null", "-"], input=text.encode(), capture_output=True)
    assert checked.returncode == 0, checked.stderr.decode()
    return [
        (entry.msgctxt, entry.msgid, entry.msgid_plural, entry.flags, entry.comment, entry.occurrences, entry.obsolete)
        for entry in polib.pofile(text)
    ]


def of_json(text):
    def without_strings(value):
        if isinstance(value, dict):
            return [(key, without_strings(member)) for key, member in value.items()]
        if isinstance(value, list):
            return list(map(without_strings, value))
        return str if isinstance(value, str) else value

    return without_strings(json.loads(text.removeprefix("\ufeff")))


def _tags_in(text):
    return Counter(re.findall(r"</?[biuvc][^>]*>", text))


def of_srt(text):
    return [(cue.index, cue.start, cue.end, bool(cue.content), _tags_in(cue.content)) for cue in srt.parse(text)]


def of_vtt(text):
    cues = webvtt.from_string(text.removeprefix("\ufeff"))
    return [(cue.identifier, cue.start, cue.end, bool(cue.text), _tags_in(cue.raw_text)) for cue in cues]


def of_csv(text):
    """The first two columns, with no more than one beside them."""
    rows = list(csv.reader(io.StringIO(text, newline="")))
    assert len(set(map(len, rows))) == 1 and len(rows[0]) <= 3
    return [row[:2] for row in rows]


def of_tsv(text):
    rows = [line.split("\t") for line in text.split("\n")[:-1]]
    assert len(set(map(len, rows))) == 1 and len(rows[0]) <= 3
    return [row[:2] for row in rows]


def of_jsonl(text):
    return [{key: value for key, value in json.loads(line).items() if key != "de"} for line in text.split("\n")[:-1]]


def structure_of(text, format):
    return globals()[f"of_{format}"](text)
