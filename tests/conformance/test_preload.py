import time

import pytest

from isolate import Limits, Mount, PolicyError, Pool, Sandbox, Secret
from tests import host
from tests.support.servers import reaching
from tests.waiting import seconds

LOADED = "import sys; print('numpy.random' in sys.modules, 'numpy' in dir())"
DRAW = "import numpy, random; print(numpy.random.random(), random.random())"


def test_modules_are_there_before_any_code_and_no_two_processes_draw_alike(make):
    first, second = (
        make(preload=["numpy.random", "random", "this"], limits=Limits(memory="256MiB")) for _ in range(2)
    )
    assert first.run(LOADED).stdout == first.run(LOADED, fresh=True).stdout == "True False\n"
    results = [first.run(DRAW), first.run(DRAW, fresh=True), first.run(DRAW, fresh=True), second.run(DRAW)]
    assert len({number for result in results for number in result.check().stdout.split()}) == 8
    assert second.run("import numpy; (numpy.ones((300, 300)) @ numpy.ones((300, 300)))[0, 0]").value == 300


@pytest.mark.parametrize("more", [{}, {"PYTHONHASHSEED": "1"}], ids=["forked", "new interpreter"])
def test_a_preloaded_module_sees_the_policys_variables(make, more):
    sb = make(preload=["xml.sax"], env={"PY_SAX_PARSER": "/chosen", **more})
    look = "import sys; print(*sys.modules['xml.sax'].default_parser_list)"
    assert sb.run(look).stdout == sb.run(look, fresh=True).stdout == "/chosen\n"


@pytest.mark.parametrize("env", [{}, {"PYTHONHASHSEED": "1"}], ids=["shared", "new interpreter"])
def test_a_module_that_fails_is_named(backend, env):
    sandbox = Sandbox(backend, preload=["json", "no_such_module"], env=env)
    with pytest.raises(PolicyError, match=r"'no_such_module' \(ModuleNotFoundError"), sandbox:
        pass


def test_a_later_sandbox_has_the_modules_and_nothing_else_of_an_earlier_one(make, serve, tmp_path):
    """Where they start from one template, each still gets its own mounts, secrets and network."""
    for name in ("first", "second"):
        api, source = serve(f"{name}.test", tls=True), host.plant(tmp_path / name, {name: name})
        sb = make(
            preload=["decimal"],
            limits=Limits(memory="128MiB"),
            mounts=[Mount(source, "/copy", "copy")],
            network=reaching(api),
            secrets=[Secret(name.upper(), f"{name}-value", hosts=[api.entry])],
        )
        look = "import os, sys; 'decimal' in sys.modules, os.listdir(), os.listdir('/copy'), 'left' in dir()"
        assert sb.run(look).value == (True, [], [name], False)
        assert sb.run("[name for name in ('FIRST', 'SECOND') if name in os.environ]").value == [name.upper()]
        sb.shell(f'touch left; curl -sS -H "X-Key: ${name.upper()}" {api.url}').check()
        assert api.seen[0].headers["X-Key"] == f"{name}-value"
        assert abs(sb.run("import time; left = 1; time.time()").value - time.time()) < seconds(1)
        sb.close()


def test_a_pools_next_lease_has_no_trace_of_the_last(backend):
    with Pool(1, backend=backend) as pool:
        with pool.sandbox() as first:
            first.run(
                "import subprocess; x = subprocess.Popen(['sleep', '300']); open('left', 'w').close()"
            ).check()
        assert not first.alive
        with pool.sandbox() as second:
            assert second.run("x").error.name == "NameError"
            assert second.shell("test ! -e left").ok
