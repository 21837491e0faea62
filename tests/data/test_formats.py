"""Every format, and every way to save it, gives the same pairs."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import pickle
import zipfile
from pathlib import Path
from xml.sax.saxutils import escape

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.harness import tar
from webdataset import TarWriter

from manyheads.config.reading import validate
from manyheads.config.resolved import DataSpec
from manyheads.data.corpora import inputs, text
from manyheads.data.corpora.corpus import training_corpora
from manyheads.data.corpora.identification import contradiction
from manyheads.data.corpora.inputs import zstd
from manyheads.errors import UserError

pytestmark = pytest.mark.quick


PAIRS = [
    ('"In need, of a quote', "Grüße; an <alle> & mehr"),
    ("a\u2028b\x85c", "d\re"),
    ('"Whole."', 'Er sagte "ja", und ging"'),
    ("English", "Englisch"),
    ("12", "null"),
]
TWO = {"source": "a.en", "target": "a.de"}


def clean(pairs):
    return [tuple(" ".join(side.split()) for side in pair) for pair in pairs]


def read(entry, langs=("en", "de")):
    entry = {"path": entry} if isinstance(entry, str | Path) else entry
    values = {"source_lang": langs[0], "target_lang": langs[1], "train": [entry]}
    return list(training_corpora(validate(DataSpec, values, "config"))[0].rows())


def write(name, content):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def lines(pairs, side):
    return "".join(f"{pair[side]}\n" for pair in pairs)


def raw_tsv(pairs):
    return "".join("\t".join(pair) + "\n" for pair in pairs)


def spreadsheet(rows, **dialect):
    csv.writer(out := io.StringIO(), **dialect).writerows(rows)
    return out.getvalue()


def tmx(pairs):
    unit = '<tu><tuv xml:lang="DE-de"><seg>{1}</seg></tuv><tuv xml:lang="en-GB"><seg>{0}</seg></tuv></tu>\n'
    units = "".join(unit.format(*map(escape, pair)) for pair in pairs)
    return f'<!DOCTYPE tmx SYSTEM "tmx14.dtd"><tmx><body>{units}</body></tmx>'


def xliff(pairs, source="en", target="de"):
    unit = "<trans-unit><source>{}</source><target>{}</target><alt-trans><target>old</target></alt-trans></trans-unit>"
    units = "".join(unit.format(*map(escape, pair)) for pair in pairs)
    return f'<xliff><file source-language="{source}" target-language="{target}"><body>{units}</body></file></xliff>'


def xliff_2(pairs):
    segments = "".join(
        "<segment><source>{}</source><target>{}</target></segment>".format(*map(escape, p)) for p in pairs
    )
    root = 'xmlns="urn:oasis:names:tc:xliff:document:2.0" srcLang="en" trgLang="de"'
    return f"<xliff {root}><file><unit>{segments}</unit></file></xliff>"


def wmt_xml(pairs):
    source, target = ("".join(f'<seg id="{n}">{escape(p[side])}</seg>' for n, p in enumerate(pairs)) for side in (0, 1))
    parts = f'<src lang="en">{source}</src><hyp system="S" lang="de">{source}</hyp>'
    parts += f'<ref lang="de" translator="A">{target}</ref>'
    return f"<dataset><doc>{parts}</doc></dataset>"


def sgml(pairs, side, document="d"):
    segments = "".join(f'<seg id="{n}">{pair[side]}</seg>\n' for n, pair in enumerate(pairs))
    return f'<srcset>\n<DOC docid="{document}">\n<p>\n{segments}</p></DOC></srcset>'


def parquet(columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), out := io.BytesIO())
    return out.getvalue()


def shard(samples):
    with TarWriter(out := io.BytesIO(), encoder=False) as writer:
        for number, sample in enumerate(samples):
            writer.write({"__key__": f"x/{number}"} | {name: value.encode() for name, value in sample.items()})
    return out.getvalue()


def zipped(files):
    with zipfile.ZipFile(out := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return out.getvalue()


WRITERS = {
    "plain.csv": lambda pairs: spreadsheet([("en", "de"), *pairs]),
    "semicolons.csv": lambda pairs: spreadsheet(
        [("My corpus", "", ""), (), ("id", "Deutsch", "English"), *(("7", t, s) for s, t in pairs), ("", "", "")],
        delimiter=";",
    ),
    "all-quoted.tsv": lambda pairs: spreadsheet([("src", "tgt"), *pairs], delimiter="\t", quoting=csv.QUOTE_ALL),
    "flat.jsonl": lambda pairs: "".join(json.dumps({"target": t, "source": s}) + "\n\n" for s, t in pairs),
    "hub.json": lambda pairs: "".join(
        json.dumps({"source": "web", "translation": {"de": t, "en": s}}, ensure_ascii=False) + "\n" for s, t in pairs
    ),
    "hub.parquet": lambda pairs: parquet({"translation": [{"de": t, "en": s} for s, t in pairs]}),
    "flat.parquet": lambda pairs: parquet(dict(zip(("eng_Latn", "deu_Latn"), zip(*pairs, strict=True), strict=True))),
    "memory.tmx": tmx,
    "strings.xlf": xliff,
    "reversed.xml": lambda pairs: xliff([pair[::-1] for pair in pairs], "de-DE", "en-US"),
    "version-2.xliff": xliff_2,
    "array.json": lambda pairs: json.dumps([{"translation": {"de": t, "en": s}} for s, t in pairs], indent=2),
    "rows.json": lambda pairs: "\ufeff " + json.dumps(pairs, ensure_ascii=False),
    "wmt.xml": wmt_xml,
    "shard.tar": lambda pairs: shard([{"en.txt": s, "de.txt": t} for s, t in pairs]),
    "json-shard.tar": lambda pairs: shard([{"json": json.dumps({"en": s, "de": t})} for s, t in pairs]),
}
COMPRESSORS = {"": bytes, ".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress, ".zst": zstd.compress}
SAVES = {
    "bom": lambda content: content.encode("utf-8-sig"),
    "crlf": lambda content: content.replace("\n", "\r\n").encode(),
    "cr": lambda content: content.replace("\r", " ").replace("\n", "\r").encode(),
    "utf-16": lambda content: content.encode("utf-16"),
    "utf-16-be": lambda content: f"\ufeff{content}".encode("utf-16-be"),
    "no final newline": lambda content: content.rstrip("\n").encode(),
}

ODD = '""\',;|\t\r\x85\u2028 &<>\\äß中🙂ab'
sentences = st.text(ODD, max_size=8).map(lambda odd: f"{odd}x{odd[::-1]}")
corpora = st.lists(st.tuples(sentences, sentences), min_size=2, max_size=6)


def as_bytes(content):
    return content.encode() if isinstance(content, str) else content


@pytest.mark.parametrize("name", WRITERS)
@given(pairs=corpora, suffix=st.sampled_from(list(COMPRESSORS)))
def test_any_text_survives_any_format_and_compression(name, pairs, suffix):
    write(name + suffix, COMPRESSORS[suffix](as_bytes(WRITERS[name](pairs))))
    assert read(name + suffix) == clean(pairs)


@given(corpora, st.sampled_from(list(SAVES.values())), st.integers(1, 9))
def test_text_files_pair_however_they_are_saved_and_read(pairs, save, chunk):
    write("a.en", save(lines(pairs, 0)))
    write("a.de", lines(pairs, 1) + "\n \n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "_CHUNK", chunk)
        assert read(TWO) == clean(pairs)


@given(corpora, st.sampled_from(list(SAVES.values())), st.sampled_from(["", "en\tde\n", "A title\n\nSource\tTarget\n"]))
def test_quotes_in_a_plain_tsv_are_text(pairs, save, heading):
    pairs = [PAIRS[0], *(tuple(side.replace("\t", " ") for side in pair) for pair in pairs)]
    assert read(write("a.tsv", save(heading + raw_tsv(pairs) + "\n\t\n"))) == clean(pairs)


@pytest.mark.parametrize(
    ("name", "content", "settings"),
    [
        ("excel.txt", spreadsheet(PAIRS, delimiter="\t").encode("utf-16"), {}),
        ("no-header.csv", spreadsheet(PAIRS), {}),
        ("titled.csv", "sep=;\nMy corpus\n" + spreadsheet(PAIRS, delimiter=";"), {}),
        ("odd-header.tsv", raw_tsv([("foo", "bar"), *PAIRS]), {"header": True}),
        ("named.tsv", raw_tsv([("b", "n", "a"), *((t, "1", s) for s, t in PAIRS)]), {"columns": ["a", "b"]}),
        ("numbered.tsv", raw_tsv([("u", "de", "en"), *(("u", t, s) for s, t in PAIRS)]), {"columns": [3, 2]}),
        ("codes.tsv", raw_tsv([("en", "de", *pair) for pair in PAIRS]), {"columns": [3, 4]}),
        ("padded.csv", spreadsheet([("My corpus", "", ""), *((*pair, "") for pair in PAIRS)]), {}),
        ("no-mark.tmx", tmx(PAIRS).encode("utf-16-le"), {"encoding": "utf-16-le"}),
        ("ragged.tsv", raw_tsv([("a", "b", "c"), *PAIRS, ("d",)]), {"skip_ragged_rows": True}),
        ("chinese.tsv", raw_tsv(PAIRS).encode("gb18030"), {"encoding": "GB18030"}),
        ("unnamed", tmx(PAIRS).encode("utf-16"), {"format": "tmx"}),
        ("one.zip", zipped({"README": "x", "__MACOSX/._a.tsv": "x", "a.tsv": raw_tsv(PAIRS)}), {}),
        (
            "opus.tgz",
            gzip.compress(tar({f"c.de-en.{n}": lines(PAIRS, s).encode() for s, n in enumerate(["en", "de"])})),
            {},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_files_as_people_have_them(name, content, settings):
    assert read({"path": write(name, content), **settings}) == clean(PAIRS)


def test_whole_quoted_sentences_keep_their_quotes_and_a_quote_never_joins_rows():
    pairs = [('"Hi."', '"Hallo."'), ('"Open', "auf"), ('shut"', "zu")]
    assert read(write("a.tsv", raw_tsv(pairs))) == pairs
    assert read(write("a.tsv", raw_tsv([pairs[0], ("a", "b")]))) == [pairs[0], ("a", "b")]


def test_sgml_keeps_bare_signs_and_joins_a_segments_lines():
    write("a.sgm", sgml([("R&D &copy <b> 1 &lt; 2\nand on",), ("",)], 0))
    write("b.xml", sgml([("x",), ("y",)], 0))
    assert read({"source": "a.sgm", "target": "b.xml"}) == [("R&D &copy <b> 1 < 2 and on", "x"), ("", "y")]


def test_iwslt_training_files_lose_their_talks_descriptions():
    for lang, line in {"en": "<3 you", "de": "ich dich"}.items():
        write(f"train.tags.{lang}", f'<doc docid="1">\n<url>x</url>\n<reviewer href="y">Z</reviewer>\n{line}\n</doc>\n')
    assert read({"source": "train.tags.en", "target": "train.tags.de"}) == [("<3 you", "ich dich")]


def test_tmx_drops_formatting_codes_and_units_that_lack_a_language():
    content = tmx([("a CODE", "b")]).replace("CODE", "<bpt>{\\b</bpt>bold <hi>word</hi><ept>}</ept>!")
    content = content.replace("<body>", '<body><tu><tuv xml:lang="fr"><seg>seul</seg></tuv></tu>')
    assert read(write("a.tmx", content)) == [("a bold word!", "b")]


@pytest.mark.parametrize("pack", [zipped, tar, lambda files: lzma.compress(tar(files))], ids=["zip", "tar", "tar.xz"])
def test_members_and_globs(pack):
    halves = {"2": PAIRS[2:], "1": PAIRS[:2]}
    files = {
        f"./d/{n}.{lang}.gz": gzip.compress(lines(half, side).encode())
        for n, half in halves.items()
        for side, lang in enumerate(["en", "de"])
    }
    name = write(f"odd [dir]/a.{'zip' if pack is zipped else 'tar.xz'}", pack(files | {"../../escape": b"x"}))
    assert read({"source": f"{name}/d/*.en.gz", "target": "odd [dir]/a.*/d/?.de.gz"}) == clean(PAIRS)
    assert read({"source": f"{name}/d/1.en.gz", "target": f"{name}/d/1.de.gz"}) == clean(PAIRS[:2])
    assert [path.name for path in Path().rglob("*")] == ["odd [dir]", Path(name).name]
    with pytest.raises(UserError, match=r"has no member d/3\.en\. It has d/2\.en\.gz"):
        read({"source": f"{name}/d/3.en", "target": f"{name}/d/1.de.gz"})


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_no_name_reaches_a_shell_and_nothing_is_unpickled():
    content = tar(
        {
            f"{n}.{field}": b"x" if field != "pyd" else pickle.dumps(Trap())
            for n in (1, 2)
            for field in ("en", "de", "pyd")
        }
    )
    assert read(write("pipe:touch ran #{0..1}.tar", content)) == [("x", "x")] * 2
    assert len(list(Path().iterdir())) == 1


SHARD = shard([{"en": "a", "de": "b"}] * 30)
LAUGHS = "".join(f'<!ENTITY e{n} "{f"&e{n - 1};" * 10 if n else "ha"}">' for n in range(10))
LONG = "x" * (text.MAX_LINE_CHARACTERS + 1)


REFUSALS = {
    "tab.tsv": ("a\tb\nc\td\ne\tf\tg\n", "tab.tsv, line 3 has 3 cells, and the others have 2"),
    "short.tsv": ("a\tb\nc\td\ne\n", "line 3 has 1 cell,"),
    "wide.tsv": ("u\ta\tb\n", "line 1: cannot find en and de among 'u', 'a', 'b'. Set `columns`"),
    "twice.csv": ("en,en,de\na,b,c\n", "the source could be en or en"),
    "open.csv": ('a,b\nc,d\n"e,f\ng,h\n', "line 3: a quoted cell does not end"),
    "either.csv": ("a,b;c\nd,e;f\n", "could be ',' or ';'"),
    "latin.tsv": ("a\tb\nc\tgrün\n".encode("latin-1"), "line 2: byte 0xfc is not valid UTF-8"),
    "bare.tsv": (raw_tsv(PAIRS).encode("utf-16-le"), "has no byte-order mark: name its encoding"),
    "long.tsv": (f"a\tb\n{LONG}", "line 2 is over the limit"),
    "endless.tsv": (LONG * 2, "line 1 is over the limit"),
    "cut.jsonl": ('{"en": "a", "de": "b"}\n{"en": "a', "line 2 is not a whole JSON object"),
    "lacking.jsonl": ('{"en": "a", "de": "b"}\n{"en": "a"}', "line 2: cannot find en and de among 'en'"),
    "list.jsonl": ('{"en": ["a"], "de": "b"}', "line 1: en is not text"),
    "half.jsonl": ('{"en": "\\ud800", "de": "b"}', "en is not valid UTF-8"),
    "deep.jsonl": ('{"a":' * 100_000, "nested too deeply"),
    "other.parquet": (parquet({"fr": ["a"], "de": ["b"]}), "cannot find en and de among 'fr', 'de'"),
    "cut.parquet": (parquet({"en": ["a"], "de": ["b"]})[:-9], "is damaged, or is not Parquet"),
    "other.tmx": (tmx(PAIRS).replace("en-GB", "fr"), "cannot find en and de among 'DE-de', 'fr'"),
    "cut.tmx": (tmx(PAIRS)[:-40], "cannot be read as XML"),
    "deep.tmx": ("<tmx>" + "<a>" * 300, "depth"),
    "laughs.tmx": (f"<!DOCTYPE tmx [{LAUGHS}]><tmx><tu><tuv><seg>&e9;</seg></tuv></tu></tmx>", "entity"),
    "outside.tmx": ('<!DOCTYPE tmx [<!ENTITY f SYSTEM "a.en">]><tmx><tu>&f;</tu></tmx>', "&f; is not expanded"),
    "two.xml": (
        wmt_xml(PAIRS).replace('hyp system="S"', 'ref translator="B"').replace("</hyp", "</ref"),
        "ref.B.de or ref.A.de",
    ),
    "one.sgm": (sgml(PAIRS, 0), "holds one language"),
    "at-a-sample.tar": (SHARD[: len(SHARD) // 4096 // 2 * 4096], "damaged or cut short"),
    "flipped.tar": (SHARD[:-20480] + bytes([SHARD[-20480] ^ 1]) * 600 + SHARD[-19880:], "damaged or cut short"),
    "reversed.csv": ("Deutsch;Englisch\nHund;dog\n", "cannot find en and de among 'Deutsch', 'Englisch'"),
    "french.csv": ("en,fr\ndog,chien\n", "cannot find en and de"),
    "comma.csv": ("en,de,note\na,b,\nc,d,\nYes, please,Ja bitte,\n", "line 4 has 4 cells"),
    "no-id.tsv": ("id\ten\tde\tscore\n1\ta\tb\t1\n2\tc\td\t1\ncat\tKatze\t0.8\n", "line 4 has 3 cells"),
    "returns.tsv": ("a\tb\rc\td\re\tf\n", "only carriage returns"),
    "splits.tar": (tar({f"{a}.{b}": b"x\ny\n" for a in ("train", "valid") for b in ("de", "en")}), "holds whole files"),
    "tables.tar": (tar({"a.tsv": b"a\tb\n", "b.tsv": b"c\td\n"}), "name a member"),
    "joined.tar": (SHARD * 2, "two archives were joined"),
    "many.zip": (zipped({"a.tsv": "", "b.tsv": ""}), "name a member"),
    **{
        f"cut.tsv{suffix}": (pack(b"a\tb\n" * 99)[:-5], "damaged or cut short")
        for suffix, pack in COMPRESSORS.items()
        if suffix
    },
}


@pytest.mark.parametrize("name", REFUSALS)
def test_what_is_ambiguous_damaged_or_over_a_limit_is_refused_with_its_place(name):
    content, message = REFUSALS[name]
    with pytest.raises(UserError) as refusal:
        read(write(name, content))
    assert name in str(refusal.value)
    assert message in str(refusal.value)


@pytest.mark.parametrize("name", ["bomb.tsv.xz", "bomb.zip", "bomb.tar.zst"])
def test_an_archive_that_expands_too_far_is_refused(name, monkeypatch):
    monkeypatch.setattr(inputs, "FREE_EXPANSION_BYTES", 1 << 20)
    content = (b"a" * 999 + b"\tb\n") * 4000
    packs = {
        ".xz": lzma.compress,
        ".zip": lambda c: zipped({"a.tsv": c}),
        ".zst": lambda c: zstd.compress(tar({"a.tsv": c})),
    }
    with pytest.raises(UserError, match="expands to over 300 times"):
        read(write(name, packs[Path(name).suffix](content)))


def test_row_numbers_are_not_taken_for_indonesian():
    assert read(write("a.csv", "id,English,Indonesian\n1,dog,anjing\n"), ("en", "id")) == [("dog", "anjing")]
    assert read(write("a.csv", "id,en\nanjing,dog\n"), ("en", "id")) == [("dog", "anjing")]


def test_a_tsv_that_is_quoted_only_around_commas_loses_the_quotes():
    assert read(write("a.tsv", 'a\tb\n"Yes, please"\tJa\n')) == [("a", "b"), ("Yes, please", "Ja")]


def test_no_side_drops_a_row_by_itself():
    files = {"source": write("a.csv", "one\n\nthree\nfour\n"), "target": write("b.csv", "eins\nzwei\ndrei\n\n")}
    assert read(files) == [("one", "eins"), ("", "zwei"), ("three", "drei"), ("four", "")]
    write("m.tmx", tmx(PAIRS).replace("en-GB", "fr", 1))
    with pytest.raises(UserError, match="cannot find en"):
        read({"source": "m.tmx", "target": "m.tmx"})


def test_globs_pair_files_by_name_whatever_their_suffixes_do_to_the_order():
    for name in ("a.en", "a.dev.en", "a.de", "a.dev.de"):
        write(name, name)
    assert read({"source": "*.en", "target": "*.de"}) == [("a.en", "a.de"), ("a.dev.en", "a.dev.de")]


def test_a_table_in_a_pipe_and_a_segment_that_never_closes_are_refused():
    os.mkfifo("pipe.tsv")
    with pytest.raises(UserError, match="is a pipe"):
        read("pipe.tsv")
    write("a.sgm", '<seg id="1">' + "some more words\n" * 100_000)
    with pytest.raises(UserError, match="line 1: this <seg> is not closed"):
        read({"source": "a.sgm", "target": "a.sgm"})


def test_paired_files_must_agree():
    write("a.sgm", sgml(PAIRS, 0))
    write("b.sgm", sgml(PAIRS, 1, "other"))
    with pytest.raises(UserError, match=r"a\.sgm has segment 0 of d but .*b\.sgm has segment 0 of other"):
        read({"source": "a.sgm", "target": "b.sgm"})
    with pytest.raises(UserError, match=r"would pair .*a\.sgm and .*b\.sgm"):
        read({"source": "*.sgm", "target": "b.sgm"})


@pytest.mark.parametrize("lang", ["de", "fr"])
def test_the_sgml_newstest2014_equals_the_plain_one(public_data, lang):
    plain, marked = (
        str(public_data / "newstest" / stem) for stem in (f"newstest2014.en-{lang}", f"sgm/newstest2014-{lang}en")
    )
    found = read({"source": f"{marked}-src.en.sgm.gz", "target": f"{marked}-ref.{lang}.sgm.gz"})
    assert len(found) == 3003
    assert found == read({"source": f"{plain}.en.gz", "target": f"{plain}.{lang}.gz"})


SUBTITLES = "1\r\n00:00:01,000 --> 00:00:02,500\r\nHello, you.\r\n\r\n"
GETTEXT = '# A comment\n#, fuzzy\nmsgid "Open, now"\nmsgstr "Auf, jetzt"\n'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("film.en.ASS.gz", gzip.compress(SUBTITLES.encode()), "holds subtitles"),
        ("film.txt", SUBTITLES, "holds subtitles"),
        ("film", "WEBVTT\n\n00:01.000 --> 00:02.000\nHello, you.\n", "holds subtitles"),
        ("app.txt", GETTEXT, "gettext PO"),
        ("sheet.xlsx", zipped({"xl/workbook.xml": "<a/>"}), "is a spreadsheet"),
        ("strings.txt", '<?xml version="1.0"?>\n' + xliff(PAIRS), "is XML"),
        ("failed.txt", "<!DOCTYPE html>\n<p>Not found, sorry</p>\n", "web page"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_a_format_that_is_not_read_is_refused_by_its_name(name, content, message):
    write(name, content)
    for entry in ({"path": name, "skip_ragged_rows": True}, {"source": name, "target": name}):
        with pytest.raises(UserError, match=message):
            read(entry)


def test_any_file_can_still_be_read_as_text():
    write("film.srt", SUBTITLES)
    assert len(read({"source": "film.srt", "target": "film.srt", "format": "text"})) == 4


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ('<ph type="lb">&lt;br/&gt;</ph>', "door Close"),
        ('<ph type="lb"/>', "door Close"),
        ("<ph>&lt;BR&gt;</ph>", "door Close"),
        (r"<ph>\line </ph>", "door Close"),
        (r"<ph>\n</ph>", "door Close"),
        ("<ph>&amp;nbsp;</ph>", "door Close"),
        ('<ept i="1">&lt;/li&gt;</ept>', "door Close"),
        ('<x ctype="x-tab"/>', "door Close"),
        ('<bpt i="1">&lt;b&gt;</bpt>', "doorClose"),
        ("<ph>&lt;pre&gt;</ph>", "doorClose"),
    ],
)
def test_a_code_leaves_a_space_if_it_stands_for_one_and_is_counted_if_not(code, expected, caplog):
    for name, writer in {"a.tmx": tmx, "a.xlf": xliff}.items():
        caplog.clear()
        assert read(write(name, writer([("door|Close", "Tür")]).replace("|", code))) == [(expected, "Tür")]
        assert ("left out 1 inline code, such as line 1" in caplog.text) == (" " not in expected)


def test_a_json_array_may_be_one_long_line_in_any_encoding_and_may_hold_bare_texts(monkeypatch):
    monkeypatch.setattr(text, "MAX_LINE_CHARACTERS", 100)
    monkeypatch.setattr(text, "_CHUNK", 7)
    assert read(write("a.json", json.dumps(PAIRS * 9, ensure_ascii=False).encode("utf-16"))) == clean(PAIRS * 9)
    sides = {role: write(f"{role}.json", json.dumps([pair[n] for pair in PAIRS])) for n, role in enumerate(TWO)}
    assert read(sides) == clean(PAIRS)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '[{"en": "a", "de": "b"}, {"en": "c"', "not one whole JSON array, after 1 item"),
        ("a.json", "[" * 2000, "deeper than the limit of 256"),
        ("a.json", '[["a", "b", "c"]]', "item 1: cannot find en and de"),
        ("a.tmx", "<tmx>" + "<a>" * 300, "past a limit on XML"),
        ("a.tmx", tmx([("a" * 10_100_000, "b")]), "past a limit on XML"),
    ],
    ids=["cut", "deep JSON", "three cells", "deep XML", "long XML"],
)
def test_a_refusal_advises_nothing_that_users_cannot_do(name, content, message):
    with pytest.raises(UserError, match=message) as refusal:
        read(write(name, content))
    assert "XML_PARSE" not in str(refusal.value)


TEXTS = {
    "en": "The children are playing with their dog in the garden behind the old house.",
    "de": "Die Kinder spielen mit ihrem Hund im Garten hinter dem alten Haus.",
    "fr": "Les enfants jouent avec leur chien dans le jardin derrière la vieille maison.",
}


@pytest.mark.parametrize(
    ("names", "langs", "said"),
    [
        (("train.de", "train.en"), "de en", "runs the other way"),
        (("a.txt", "b.txt"), "de en", "runs the other way"),
        (("train.en", "train.fr"), "en fr", "the name and the text of train.fr both say fr"),
        (("c.en.gz", "c.en.de.gz"), "en de", None),
        (("train.de", "train.en"), "en de", None),  # only the names are wrong
        (("train.src", "train.tgt"), "en de", None),
    ],
)
def test_text_that_contradicts_the_languages_is_found(names, langs, said):
    found = contradiction([[TEXTS[lang] for lang in langs.split()]] * 5, ("en", "de"), names)
    assert said in found if said else found is None


@pytest.mark.parametrize("members", [10, 100])
def test_a_glob_reads_a_tar_twice_however_many_members_it_matches(monkeypatch, members):
    contents = {f"part-{number:03d}.en": f"line {number}\n".encode() for number in reversed(range(members))}
    Path("text.tar").write_bytes(tar(contents | {"other.de": b"no"}))
    passes = []
    tar_files = inputs._tar_files
    monkeypatch.setattr(inputs, "_tar_files", lambda stream: passes.append(1) or tar_files(stream))
    found = {}
    for file in inputs.find_inputs(Path("text.tar/*.en").absolute()):
        with file.open() as stream:
            found[file.member] = stream.read()
    assert (found, len(passes)) == (contents, 2)
