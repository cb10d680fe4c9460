"""Operators on text, against onnxruntime."""

import itertools
import sys

import numpy as np
import pytest

import onnx_fx
from tests.support.ml import check_traced, strings
from tests.support.models import check_node, node_model

TEXTS = strings([["a,b,,c ", "", "  Über  die Brücke "], [",", "aab abab", "x1_y-22;z"]])


@pytest.mark.parametrize("y", [TEXTS, TEXTS[0], strings("!")])
@pytest.mark.parametrize("x", [TEXTS, strings("é")])
def test_concat(x, y):
    check_node("StringConcat", [x, y], 20)


@pytest.mark.parametrize("maxsplit", [None, 0, 1])
@pytest.mark.parametrize("delimiter", [None, "", ",", "ab"])
@pytest.mark.parametrize("x", [TEXTS, TEXTS[:0], strings("p q")])
def test_split(x, delimiter, maxsplit):
    check_node("StringSplit", [x], 20, outputs=2, delimiter=delimiter, maxsplit=maxsplit)


@pytest.mark.parametrize("is_case_sensitive", [0, 1])
@pytest.mark.parametrize("action", ["NONE", "LOWER", "UPPER"])
@pytest.mark.parametrize("x", [["The", "Straße", "ΟΔΟΣ", "the", "É"], [["the"]]])
def test_normalizer(x, action, is_case_sensitive):
    options = {"stopwords": ["the", "é"], "is_case_sensitive": is_case_sensitive}
    check_node(
        "StringNormalizer", [strings(x)], 10, case_change_action=action, locale="C.UTF-8", **options
    )


def test_a_locale_with_its_own_cases_is_refused():
    with pytest.raises(onnx_fx.UnsupportedError, match="tr_TR"):
        onnx_fx.load(node_model("StringNormalizer", [TEXTS[0]], 10, locale="tr_TR")[0])


SAMPLES = strings(
    ["".join(chars) for n in range(4) for chars in itertools.product("abA1 \né-]", repeat=n)]
    + ["٣", "É", "a{,2}", "a.b*", "\v", "\\"]
)
PATTERNS = [
    *(
        "",
        "a|ab|",
        "(a|b)*1?",
        "a+?b*?",
        "(a*)*b",
        "[ab]{2}",
        "a{1,2}b{0,}",
        "a{,2}",
        "(?:ab){1}.?",
    ),
    *(".", "(?s).+", r"\w+", r"\W\d?", r"\s\S*", r"[^\s\d]+", r"[\D]", "[]a-]+", "[^]]", "[1-a]+"),
    *("[[:alpha:][:digit:]]+", "[[:^lower:]]", "[[:space:]]", r"\pL+", r"\p{Lu}\PL", r"[\p{^Nd}]"),
    *("(?i)a+É?", "a(?i)a|b", "(?i:a)a", "(?i)[^a]", "(?i)a(?-i)a", "(?P<x>a)(?<y>b)", r"\Qa.b*\E"),
    *("^a$", "a$\n", "(?m)a$\n^b", r"\Aa\z", r".\b.", r".\B.", r"\x61\x{e9}", r"\141\n", r"\\|\-"),
]


@pytest.mark.parametrize("pattern", PATTERNS)
def test_regex(pattern):
    check_node("RegexFullMatch", [SAMPLES], 20, pattern=pattern)


def test_a_regex_does_not_backtrack():
    check_node("RegexFullMatch", [strings(["a" * 5000])], 20, pattern="(a+)+b")


@pytest.mark.parametrize("pattern", ["(a", "a)", "[a", "a**", "(?=a)", r"(a)\1", "a{2,1}", "[b-a]"])
def test_a_bad_pattern_is_refused_at_load(pattern):
    with pytest.raises(onnx_fx.ModelError, match="the pattern"):
        onnx_fx.load(node_model("RegexFullMatch", [TEXTS], 20, pattern=pattern)[0])


@pytest.mark.parametrize("pattern", ["((a{1000}){1000}){1000}", "(" * 9999], ids=["long", "deep"])
def test_a_pattern_beyond_the_limits_is_refused_at_load(pattern):
    with pytest.raises(onnx_fx.ModelError, match="RegexFullMatch.*RE2 refuses"):
        onnx_fx.load(node_model("RegexFullMatch", [TEXTS], 20, pattern=pattern)[0])


def test_unicode_scripts():
    check_node("RegexFullMatch", [strings(["αβ", "ab"])], 20, pattern=r"\p{Greek}+")


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "re2", None)
    with pytest.raises(onnx_fx.UnsupportedError, match=r"RegexFullMatch.*onnx-fx\[text\]"):
        onnx_fx.load(node_model("RegexFullMatch", [TEXTS], 20, pattern="used nowhere else")[0])


@pytest.mark.parametrize("x", [TEXTS, strings(["", ""])])
@pytest.mark.parametrize("mark", [0, 1])
@pytest.mark.parametrize(
    "options",
    [
        {"tokenexp": "[a-zA-Z0-9_]+"},
        {"tokenexp": r"\b\w\w+\b"},
        {"tokenexp": "a|ab|aba", "mincharnum": 2},
        {"tokenexp": "."},
        {"separators": [""]},
        {"separators": [" ", ",|,,", "[-;]"]},
        {"separators": [" +"], "mincharnum": 4},
    ],
)
def test_tokenizer(options, mark, x):
    options = {"mincharnum": 1, "pad_value": "#", "mark": mark} | options
    check_node("Tokenizer", [x], 1, domain="com.microsoft", **options)


TOKENS = np.random.default_rng(0).integers(4, size=(5, 30))
POOL = [2, 0, 9, 0, 1, 2, 2, 3, 0, 0, 1, 2, 3, 3, 3]
GRAMS = {"ngram_counts": [0, 3, 9], "ngram_indexes": [7, 1, 2, 0, 4, 3, 6, 5]}


def grams(mode, lengths, skip):
    bounds = {"min_gram_length": lengths[0], "max_gram_length": lengths[1], "max_skip_count": skip}
    return {"mode": mode, "weights": np.arange(1.0, 9).tolist(), **bounds, **GRAMS}


@pytest.mark.parametrize("x", [TOKENS, TOKENS[0].astype(np.int32), TOKENS[:, :1], TOKENS[:, :0]])
@pytest.mark.parametrize(
    "options",
    [grams("TF", (1, 3), 2), grams("IDF", (2, 2), 0), grams("TFIDF", (2, 3), 10**6)],
)
def test_tf_idf(x, options):
    check_node("TfIdfVectorizer", [x], 9, pool_int64s=POOL, **options)


def test_tf_idf_of_strings():
    pool, x = [str(token) for token in POOL], TOKENS.astype(str).astype(object)
    check_node("TfIdfVectorizer", [x], 9, pool_strings=pool, **grams("TFIDF", (1, 3), 1))


def test_tf_idf_of_integers_traces():
    options = grams("TFIDF", (1, 3), 1)
    check_traced(*node_model("TfIdfVectorizer", [TOKENS], 9, pool_int64s=POOL, **options))
