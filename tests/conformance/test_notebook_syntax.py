import re

import pytest

from isolate import ProtocolError

# The cell, what it prints, and its value.
CELLS = [
    ("!echo a; echo b >&2; exit 3\n_exit_code", "a\n", 3),
    ("print(1)\n!echo 2\nprint(3)", "1\n2\n3\n", None),
    (
        "n, name = 2, 'x'\n!echo {n + 1} $name $name.txt {n:02} $$n '$n' {{a}} ${n:-u}",
        "3 x x.txt 02 $n {a} u\n",
        None,
    ),
    ("!echo a b | awk '{print $2}' | awk '{print}'", "b\n", None),
    ("def f(word):\n    for _ in 'ab':\n        !echo {word}\nf('hi')", "hi\nhi\n", None),
    ("!echo it\\'s \\(\n!echo one \\\n  two\n1", "it's (\none two\n", 1),
    (
        "lines = !printf 'a 1\\nb 2'\nlines, lines.s, lines.grep('B').fields(1)",
        "",
        (["a 1", "b 2"], "a 1 b 2", ["2"]),
    ),
    ("!!echo a", "", ["a"]),
    ("%matplotlib inline\n%config InlineBackend.figure_format = 'png'\n%load_ext autoreload\n1", "", 1),
    ("%env COLOUR=dark red\n!echo $COLOUR\n%env COLOUR", "env: COLOUR=dark red\ndark red\n", "dark red"),
    (
        "top = %pwd\n%mkdir -p 'a b'\n%cd -q a b\n!touch f\n%ls\n%cd -q -\nagain = %pwd\ntop == again",
        "f\n",
        True,
    ),
    ("%%bash\nread -r line; for n in 1 2; do\n  echo $n\ndone", "1\n2\n", None),
    ("# a comment\n\n%%sh\necho a", "a\n", None),
    ("%%writefile made.py\nimport sys\n\nmade = sys.argv[1:]", "Writing made.py\n", None),
    ("%%writefile -a made.py\nprint('{made}')\n", "Appending to made.py\n", None),
    ("%run made.py a 'b c'\nmade", "{made}\n", ["a", "b c"]),
    ("%%capture kept\nprint(1); display(2)\n!echo 3\n4", "", None),
    ("kept.stdout, [each['text/plain'] for each in kept.outputs]", "", ("1\n3\n", ["2", "4"])),
    ("    if True:\n        n = 5\n\n    n", "", 5),
    ("```python\nn = 6\nn\n```", "", 6),
    ("\n```\n  !echo a\n  7```\n", "a\n", 7),
    ("```bash\necho a\n```", "a\n", None),
    (">>> if True:\n...     n = 8\n>>> n\n8", "", 8),
    ("\ufeff!echo a\r\nn = '''\r\n'''\r\nn", "a\n", "\n"),
    ("missing?", "Object `missing` not found.\n", None),
    ("import os\nos.getcwd*?", "os.getcwd\nos.getcwdb\n", None),
    ("%pip install -q pytest > /dev/null && echo on", "on\n", None),
    # Beside a magic, what only looks like one is left alone.
    ("!true\nn = (7\n%4)\ntext = '''\n!a\n%b\nc?\n'''  # why?\nn, text", "", (3, "\n!a\n%b\nc?\n")),
    ("!true\nn = 7 \\\n%4\nprint('a = %s' % n, n !=3)\nd = {'a = !b': 1}\nd['a = !b']", "a = 3 False\n", 1),
]


def test_what_models_write(sb):
    for code, printed, value in CELLS:
        result = sb.run(code)
        assert (result.error, result.stdout, result.value) == (None, printed, value), code


def test_a_commands_output_keeps_its_place(sb):
    result = sb.run("print('a', end='')\n!echo b >&2\nprint('c')")
    assert result.events == [("stdout", "a"), ("stderr", "b\n"), ("stdout", "c\n")]


def test_timing(sb):
    timed = sb.run("%%time\nimport asyncio\nawait asyncio.sleep(0)\nn = 2\nn")
    assert (timed.value, bool(re.fullmatch(r"CPU times: .*\nWall time: \S+ .?s\n", timed.stdout))) == (
        2,
        True,
    )
    assert sb.run("%time n = 3\nm = %time n + 1\nm").value == 4
    counted = sb.run("calls = []\n%timeit -n 3 -r2 calls.append(1)\nlen(calls)")
    assert (counted.value, counted.stdout.endswith("2 runs, 3 loops each)\n")) == (6, True)
    assert sb.run("%%timeit -n1 -r1 -q n = 9\ncalls.append(n)").ok
    assert sb.run("calls[-1], n").value == (9, 3)
    assert "function calls" in sb.run("%prun -l 1 sum([1])").stdout


def test_help(sb):
    sb.run("def double(n: int):\n    'Twice n.'\n    return 2 * n")
    assert re.search(r"(?s)Signature: double\(n: int\).*Twice n", sb.run("double?").stdout)
    assert "return 2 * n" in sb.run("??double").stdout
    assert re.search(r"double +function", sb.run("%whos").stdout)


def test_the_last_value_and_the_semicolon(sb):
    sb.reset()
    sb.run("6")
    hidden = sb.run("display('é'); (_ * 7) ;  # quiet")
    assert (hidden.value, hidden.outputs) == (42, [{"text/plain": "'é'"}])
    assert sb.run("a = 1; _  # loud;").outputs == [{"text/plain": "6"}]
    assert sb.run("%%time\n1;").outputs == []
    sb.run("import gettext; gettext.install('none'); 1")
    assert sb.run("_('text')").value == "text"
    sb.reset()


@pytest.mark.parametrize(
    "code",
    [
        "!true \\\n  x\n\n1 / 0",
        "%%time\n\n\n1 / 0",
        "```python\n  %env A=1\n\n  1 / 0\n```",
        "!true\n\n\n%time 1 / 0",
        "!true\n\n\n1 / 0 +",
    ],
)
def test_line_numbers_stay_right(sb, code):
    traceback = sb.run(code).error.traceback
    assert re.findall(r"line (\d+).*\n.*1 / 0", traceback)[-1] == "4"
    assert ("During handling" in traceback, "_isolate" in traceback) == (False, False)


def test_mistakes_are_named(sb):
    for code, (name, words) in {
        "%nonsense": ("UsageError", "%timeit"),
        "%%nonsense\n1": ("UsageError", "%%writefile"),
        "1\n%%time\n2": ("SyntaxError", "line 2"),
        "%load_ext sql": ("UsageError", "autoreload"),
        "%%writefile\na": ("UsageError", "name one file"),
        "%%bash\nexit 4": ("CalledProcessError", "status 4"),
        "%cd absent": ("FileNotFoundError", "absent"),
        "!pip install absent-here": ("InstallError", "allow_install=True"),
        "text = '''\n```python\nprint(1)\n```\n''' +": ("SyntaxError", "line 5"),
    }.items():
        result = sb.run(code)
        assert (result.error.name, words in result.error.message, result.stdout) == (name, True, ""), code
    assert sb.run("!true", fresh=True).error.name == "SyntaxError"


def test_autoreload(sb):
    source = "class A:\n    def n(self): return {0}\ndef f(): return {0}"
    sb.files.write_text("reloaded.py", source.format(1))
    sb.run("%autoreload 2\nfrom reloaded import A, f\na = A()").check()
    sb.run("a.n()")
    sb.files.write_text("reloaded.py", source.format(20))
    assert sb.run("f(), a.n()").value == (20, 20)
    sb.files.write_text("once.py", "print('imported')")
    assert [sb.run(code).stdout for code in ("import once", "%autoreload 0")] == ["imported\n", ""]


def test_plain_python_loads_nothing_and_sees_no_ipython(sb):
    sb.reset()
    loaded = "import sys; any('magics' in name for name in sys.modules)"
    assert sb.run(f"'''\n!ls\n'''; {loaded}").value is False
    assert sb.run("get_ipython().config").error.name == "NameError"
    sb.files.write_text("shlex.py", "raise SystemExit('not the standard one')")
    assert sb.run(f"get_ipython().system('rm shlex.py')\n{loaded}").value is True
    assert not sb.files.exists("shlex.py")


def test_a_timeout_ends_a_command_and_keeps_the_state(sb):
    sb.run("kept = 1\n!true")
    assert sb.run("!sleep 300", timeout=0.3).reason == "timeout"
    assert sb.run("kept").value == 1


@pytest.mark.parametrize("question", ["{'op': 'other'}", "{'op': 'install', 'requirements': [1]}"])
def test_the_host_checks_what_a_cell_asks(make, question):
    with pytest.raises(ProtocolError):
        make().run(f"%env A=1\n__notebook__.notebook.ask({question})")
