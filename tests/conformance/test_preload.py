import pytest

from isolate import PolicyError, Pool, Sandbox

LOADED = "import sys; print('numpy.random' in sys.modules, 'numpy' in dir())"
DRAW = "import numpy, random; print(numpy.random.random(), random.random())"


def test_modules_are_there_before_any_code_and_no_two_processes_draw_alike(make):
    first, second = (make(preload=["numpy.random", "random", "this"]) for _ in range(2))
    assert first.run(LOADED).stdout == first.run(LOADED, fresh=True).stdout == "True False\n"
    results = [first.run(DRAW), first.run(DRAW, fresh=True), first.run(DRAW, fresh=True), second.run(DRAW)]
    assert len({number for result in results for number in result.check().stdout.split()}) == 8
    assert second.run("import numpy; (numpy.ones((300, 300)) @ numpy.ones((300, 300)))[0, 0]").value == 300


@pytest.mark.parametrize("more", [{}, {"PYTHONHASHSEED": "1"}], ids=["forked", "new interpreter"])
def test_a_preloaded_module_sees_the_policys_variables(make, more):
    sb = make(preload=["sysconfig"], env={"_PYTHON_PROJECT_BASE": "/chosen", **more})
    look = "import sys; print(sys.modules['sysconfig']._PROJECT_BASE)"
    assert sb.run(look).stdout == sb.run(look, fresh=True).stdout == "/chosen\n"


@pytest.mark.parametrize("env", [{}, {"PYTHONHASHSEED": "1"}], ids=["shared", "new interpreter"])
def test_a_module_that_fails_is_named(backend, env):
    sandbox = Sandbox(backend, preload=["json", "no_such_module"], env=env)
    with pytest.raises(PolicyError, match=r"'no_such_module' \(ModuleNotFoundError"), sandbox:
        pass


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
