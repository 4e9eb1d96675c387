"""Placeholders and quoting, checked against a real shell."""

import random
import subprocess
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest

import grainflow as gf
from file_clusters import ODD_NAMES

HOSTILE = [
    *ODD_NAMES,
    "",
    "'; touch hacked; '",
    '"; touch hacked; "',
    "a[$(touch hacked)]",
    "\\",
    "*",
    "x\nEOF\ny",
    "~",
]


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def printed(template, item):
    return gf.command(template)(item).stdout


@pytest.mark.parametrize(
    ("template", "item", "expected"),
    [
        ("echo {} {.} {/} {/.} {//}", "a.d/b.tar.gz", "a.d/b.tar.gz a.d/b.tar b.tar.gz b.tar a.d"),
        ("echo {.} {//} {#} {%}", Path("plain"), "plain . 1 1"),
        ("echo {2} {1/.} {-1}", ("d/a.b", 2, 0.5), "2 a 0.5"),
        ("printf '<%s>' {} '{}'; echo", ["a b", "c"], "<a b><c><a b c>"),
        ("echo {learning rate} {path/.} {1}", {"learning rate": 1, "path": b"d/a.b"}, "1 a 1"),
        ("echo {y}", namedtuple("Point", "x y")(1, 2), "2"),
        ("echo {2}", np.arange(3), "1"),
        ("echo", "appended", "appended"),
        ("x=1; echo ${x} {a,b}{} {1..2} \\{\\} # it's {}", "c", "1 ac bc 1 2 {}"),
        ("echo {n} | awk '{print}' | grep -E '^a{2}$'", {"n": "aa"}, "aa"),
        ("echo $(( {} + 1 )) ${unset:-{}}; [[ {} -gt 1 ]]", 2, "3 2"),
        ("echo eval {}", "a b", "eval a b"),
        ("cat <<'EOF'\n$x it's {}\nEOF", "word", "$x it's word"),
        ("sh -c {}", "echo asked for", "asked for"),
        (["printf", "%s|%s|%s\\n", "$HOME {1}", "{}"], ("a b", "c"), "$HOME a b|a b|c"),
    ],
)
def test_placeholders(template, item, expected):
    assert printed(template, item) == expected + "\n"


@pytest.mark.parametrize(
    "template",
    [
        "echo $(( {} ))",
        '(( "{}" > 1 ))',
        "echo $[{}]",
        "[[ 1 && {} -eq 1 ]]",
        "x=abc; echo ${x:{}}",
        "let x={}",
        "a[{}]=1",
        "eval echo '{}'",
        "if true; then trap 'echo {}' EXIT; fi",
        'sh -c "echo $HOME {}"',
        "cat <<'EOF'\n{}\nEOF",
    ],
)
def test_a_value_is_refused_where_no_quoting_would_keep_it_text(template):
    with pytest.raises(ValueError, match="where the shell could run it"):
        gf.command(template)("a[$(touch hacked)]")


@pytest.mark.parametrize(
    ("template", "item", "message"),
    [
        ("echo {lrate}", {"lr": 1}, r"has \{lrate\}, but the item's names are \['lr'\]"),
        ("echo '{LR}'", {"lr": 1}, r"has \{LR\}"),
        ("echo {3}", (1, 2), "has only 2"),
        ("echo {= s/a/b/ =}", 1, "is Perl"),
        ("echo 'open {}", 1, "' at character 6 is never closed"),
        ("echo first;", "rm", "has no placeholder"),
        ("echo {}", "a\0b", "null character"),
        (" ", 1, "is no command"),
    ],
)
def test_a_slip_is_named(template, item, message):
    with pytest.raises(ValueError, match=message):
        gf.command(template)(item)


def random_word(draw, depth, value):
    """Shell text for one word, and what that must come to."""
    kind = draw.randrange(9 if depth else 5)
    if kind < 5:
        return [
            ("{}", value),
            ("'a\"$({}'", f'a"$({value}'),
            ('"it\'s \\"{}\\\\"', f"it's \"{value}\\"),
            ("$'\\'{}\\t'", f"'{value}\t"),
            ('\\"\\ "${unset:-)}"a#', '" )a#'),
        ][kind]
    inner, expected = random_word(draw, depth - 1, value)
    if kind == 5:
        other, more = random_word(draw, depth - 1, value)
        return inner + other, expected + more
    if kind == 6:
        return f'"$(case a in a) printf %s. {inner};; esac # it\'s )\n)"', expected + "."
    if kind == 7:
        return f'"$( (printf %s. {inner}) )"', expected + "."
    script = f"printf %s. {inner}".replace("'", "'\"'\"'")
    return f"\"$(bash -c '{script}')\"", expected + "."


@pytest.mark.parametrize("rounds", [2, pytest.param(30, marks=pytest.mark.slow)])
def test_a_value_stays_text_however_it_is_quoted(rounds, tmp_path):
    draw = random.Random(1)
    for value in HOSTILE * rounds:
        word, expected = random_word(draw, 3, value)
        template = f"cd {tmp_path}; printf '%s|' {word}"
        expected += "|"
        if draw.random() < 0.3:
            template += '; cat <<-EOF; printf %s "`printf %s. {}`"\n\tit\'s "{}" $(printf %s. \'{}\')\n\tEOF'
            expected += f'it\'s "{value}" {value}.\n{value}.'
        template += "\n: {}"
        done = gf.command(template)(value)
        assert done.stdout == expected, template
        shown = subprocess.run(["bash", "-c", done.args], capture_output=True, check=True)
        assert shown.stdout.decode(errors="surrogateescape") == expected, done.args
    assert list(tmp_path.iterdir()) == []
