"""What is particular to an interpreter for bash, JavaScript or R."""

import base64

import pytest

from isolate import Limits
from tests.waiting import time_to_get_going

from .test_interpreters import start

# A cell, its exit code, its stdout and a part of its stderr.
TROUBLES = [
    ("echo out; echo err >&2; (exit 255)", 255, "out\n", "err\n"),
    ("true\nabsent", 127, "", "line 2: absent: command not found"),
    ("printf unended", 0, "unended", ""),
    ("exit 3; echo no", 3, "", ""),
    ("g() { while :; do exit 260; done; echo no; }; if g; then echo no; else echo no; fi", 4, "", ""),
    ("echo 'exit 9; echo no' > script; . ./script; echo no", 9, "", ""),
    ("echo kept > file; true && exit 1; (echo no) > file", 1, "", ""),
    ("cat file; echo $(exit 7; echo no) $?", 0, "kept\n7\n", ""),
    ("set -e; false || echo on; false; echo no", 1, "on\n", ""),
    ("set -e; g() { false; echo no; }; g; echo no", 1, "", ""),
    ("set -e; trap 'echo failed' ERR; false; echo no", 1, "failed\n", ""),
    ("false", 1, "failed\n", ""),
    ("trap - ERR; set -e; exit 4", 4, "", ""),
    ("set -eu; g() { local kept=local; echo $absent; }; g; echo no", 1, "", "unbound variable"),
    ("set -e\nif then", 2, "", "syntax error"),
    ("if then", 2, "", "syntax error"),
    ("echo 'unclosed", 2, "", "unexpected EOF"),
    ("cat <<END\nunclosed", 0, "unclosed\n", "here-document"),
    ("cat; read line; echo $?", 0, "1\n", ""),
    ("exec >/dev/null 2>&1 </dev/zero; echo hidden", 0, "", ""),
    ("exec 3>file 200>lock; echo no; break", 0, "no\n", ""),
    ("echo open >&3; cat file; continue; echo no", 0, "open\n", ""),
    ("read() { :; }; printf() { :; }; IFS=i; unalias -a; PATH=", 0, "", ""),
]
KEEP = 'cd "$here"; declare kept=1; declare -A map=([a b]=2); export SHOWN=3; f() { echo "$1"; }'
SHOW = 'set +eu; f "$PWD $kept ${map[a b]} $("$BASH" -c "echo \\$SHOWN")"'


def test_bash_keeps_its_state_through_every_trouble(sb, here):
    with sb.interpreter("bash") as bash:
        bash.run(KEEP, variables={"here": here}).check()
        for code, exit_code, stdout, complaint in TROUBLES:
            result = bash.run(code)
            assert (result.exit_code, result.stdout, result.state_lost) == (exit_code, stdout, False), code
            assert complaint in result.stderr if complaint else not result.stderr, code
            assert bash.run(f"echo $?; {SHOW}").stdout == f"{exit_code}\n{here} 1 2 3\n", code


def test_bash_keeps_its_jobs_and_options_through_a_timeout(sb):
    with sb.interpreter("bash") as bash:
        bash.run("sleep 600 & set -e").check()
        for code in ("wait", "g() { while :; do sleep 600 | cat || :; done; }; g"):
            result = bash.run(f"{code}; echo no", timeout=time_to_get_going(sb))
            assert (result.reason, result.stdout, result.state_lost) == ("timeout", "", False)
        assert bash.run("kill %1; wait %1; echo no").exit_code == 143


def test_bash_traces_only_the_cell_and_takes_a_long_one(sb):
    with sb.interpreter("bash") as bash:
        bash.run("set -xa")
        assert bash.run("exit 2").stderr.lstrip("+") == " exit 2\n"
        assert bash.run(f"set +x; wc -c <<END\n{'é' * 100_000}\nEND").stdout == "200001\n"
        assert bash.run('echo "${#list[@]} ${list[1]}"', variables={"list": [1, "a b"]}).stdout == "2 a b\n"
        result = bash.run("exec sh -c 'exit 5'")
        assert (result.exit_code, result.state_lost) == (5, True)


def test_javascript(sb, here):
    sb.files.write_text(f"{here}/old.js", "exports.n = 1")
    sb.files.write_text(f"{here}/new.mjs", "export const n = 2; export default 3")
    with start(sb, "javascript", cwd=here) as node:
        for number in (1, 2):
            assert (
                node.run(f"let a = {number}; const b = await Promise.resolve(a); a + b").value == 2 * number
            )
        assert node.run("[a, b]", variables={"a": 7, "b": None}).value == [7, None]
        imports = "import three, {n as two} from './new.mjs'\n"
        last = "[require('./old').n, two, three, (await import('./new.mjs')).n, 'import(x)']"
        assert node.run(imports + last).value == [1, 2, 3, 2, "import(x)"]
        data = {"__proto__": [-300, 0.5, -(2**70), True, b"\0", float("inf")]}
        assert node.run("data", variables={"data": data}).value == data
        result = node.run("console.error('e'); new Map([[1, 2]])")
        assert (result.value, result.outputs) == (None, [{"text/plain": "Map(1) { 1 => 2 }"}])
        assert result.stderr == "e\n"
        assert node.run("Array(2e6)").truncated

        error = node.run("function f() { throw new RangeError('far') }\nf()").error
        assert (error.name, error.message, error.traceback.count(" at ")) == ("RangeError", "far", 2)
        assert node.run("let =;").error.name == "SyntaxError"
        assert node.run("void Promise.reject(new Error('alone'))").error.message == "alone"

        loop = "var n = 0; for (;;) n += await new Promise((done) => setTimeout(done, 1, 1))"
        assert node.run(loop, timeout=time_to_get_going(sb)).error.name == "TimeoutError"
        assert node.run("var m = n; await new Promise((done) => setTimeout(done, 30)); n - m").value == 0
        assert node.run("for (;;) console.log()", timeout=time_to_get_going(sb)).reason == "timeout"
        assert node.run("console.log('still')").stdout == "still\n"
        with pytest.raises(ValueError, match="not a name"):
            node.run("", variables={"a = 1": 2})


def test_javascript_says_where_a_syntax_error_is(sb, here):
    sb.files.write_text(f"{here}/bad.js", "let =;")
    with start(sb, "javascript", cwd=here) as node:
        assert node.run("\nlet =;").error.traceback.splitlines()[1:] == ["    at <cell-1>:2"]
        node.run("function read() { JSON.parse('{') }").check()
        assert "at read (<cell-2>:1:" in node.run("read()").error.traceback
        error = node.run("require('./bad.js')").error
        assert "bad.js:1" in error.traceback
        assert error.message in error.traceback


def test_javascript_may_reuse_a_built_in_name_and_start_with_a_shebang(sb):
    with start(sb, "javascript") as node:
        node.run("class Map {}; class Symbol {}; const Object = 1, Number = 2; let given").check()
        assert node.run("[Object, { given }]", variables={"given": 3}).value == [1, {"given": 3}]
        assert node.run("#!/usr/bin/env node\n'import(x)'").value == "import(x)"


def test_what_passes_the_output_limit_is_cut(make):
    with start(make(limits=Limits(output="8KiB")), "javascript") as node:
        result = node.run("'x'.repeat(1e6)")
        assert (result.value, result.truncated, len(result.outputs)) == (None, True, 1)
        result = node.run("throw new TypeError('x'.repeat(1e6))")
        assert (result.error.name, result.truncated) == ("TypeError", True)
        assert len(result.error.message) <= 8192


def test_r(sb, here):
    with start(sb, "r", cwd=here) as r:
        result = r.run("x <- 1:2; x; warning('w'); closeAllConnections(); data.frame(x, y = c('é', NA))")
        assert (result.stdout, result.stderr) == ("[1] 1 2\n", "Warning: w\n")
        assert result.value == {"x": [1, 2], "y": ["é", None]}
        data = {"numbers": [0.1, None], "mixed": [1, "a"], "raw": b"\0", "flag": False, "": None}
        assert r.run("data[1:4]", variables={"data": data}).value == dict(list(data.items())[:4])
        result = r.run("stats::lm(x ~ 1)")
        assert (result.value, "Coefficients" in str(result)) == (None, True)

        error = r.run("f <- function() stop('far'); g <- function() f(); g()").error
        assert (error.name, error.message) == ("simpleError", "far")
        assert error.traceback == '1: g()\n2: f()\n3: stop("far")\nError in f(): far\n'
        assert "unexpected" in r.run("1 +* 2").error.message

        shown = []
        result = r.run("plot(x); hist(x); png('own.png'); plot(x)", on_output=shown.append).check()
        assert [base64.b64decode(output["image/png"])[:4] for output in shown] == [b"\x89PNG"] * 2
        assert r.run("invisible(dev.off()); file.exists('own.png')").outputs == [{"text/plain": "[1] TRUE"}]


def test_in_r_the_function_that_signals_a_condition_decides_whether_the_cell_ends(sb):
    with start(sb, "r") as r:
        assert r.run("kept <- 1L; try(stop('x', call. = FALSE))").stderr == "Error : x\n"
        for code, stderr in [
            ("tryCatch(stop('x'), error = function(e) message(e))", "x"),
            ("tryCatch(warning('x'), warning = function(w) message(w))", "x"),
            ("warning(simpleError('x'))", "Warning: x\n"),
        ]:
            result = r.run(f"{code}; kept")
            assert (result.value, result.stderr) == (1, stderr), code
        for code, name in [
            ("tryCatch(warning('x'), warning = function(w) stop(w))", "simpleWarning"),
            ("stop(structure(list(message = 'x'), class = c('own', 'condition')))", "own"),
            ("withCallingHandlers(message(simpleError('x')), error = function(e) stop(e))", "simpleError"),
        ]:
            result = r.run(f"{code}; kept")
            assert not result.state_lost, code
            assert (result.error.name, result.error.message, result.stderr) == (name, "x", ""), code
