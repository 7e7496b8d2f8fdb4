"""`multiprocessing` under every start method. From Python 3.14, the default is "forkserver"."""

import pytest

from tests.waiting import seconds

METHODS = [None, "spawn", "forkserver"]

DEFINITIONS = """
import dataclasses, functools, math, multiprocessing, os.path, xml.dom.minidom
SCALE = 10
@dataclasses.dataclass
class Point:
    x: int
@functools.cache
def root(n):
    return math.isqrt(n)
def scaled(n):
    return Point(SCALE * root(n) + len(xml.dom.minidom.parseString("<a/>").childNodes))
"""


@pytest.fixture
def new(sb):
    sb.reset()
    yield sb
    sb.reset()


@pytest.mark.parametrize("method", METHODS)
def test_a_pool_runs_what_earlier_cells_defined(new, method):
    new.run(DEFINITIONS).check()
    new.run("unpicklable = open(os.devnull)\ndef unused(): return unpicklable\nSCALE = 100").check()
    code = f"with multiprocessing.get_context({method!r}).Pool(2) as pool: points = pool.map(scaled, [4, 9])"
    assert new.run(f"{code}\npoints == [Point(201), Point(301)]", timeout=seconds(60)).check().value is True


@pytest.mark.parametrize("method", METHODS)
def test_a_script_is_imported_again_as_it_is_outside(sb, method):
    script = f"""{DEFINITIONS}
def name():
    return __name__
if __name__ == "__main__":
    from concurrent.futures import ProcessPoolExecutor
    print("once")
    context = multiprocessing.get_context({method!r})
    expected = "__main__" if context.get_start_method() == "fork" else "__mp_main__"
    with ProcessPoolExecutor(1, context) as pool:
        print(*pool.map(scaled, [4, 9]))
        print(pool.submit(name).result() == expected)
"""
    result = sb.run(script, fresh=True, timeout=seconds(60)).check()
    assert (result.stdout, result.stderr) == ("once\nPoint(x=21) Point(x=31)\nTrue\n", "")


def test_a_child_shares_a_cells_queue_and_can_have_children(new):
    code = """
import multiprocessing
context = multiprocessing.get_context("spawn")
def square(n):
    return n * n
class Worker(context.Process):
    def run(self):
        with context.Pool(1) as pool:
            results.put(pool.map(square, [2, 3]))
results = context.Queue()
worker = Worker()
worker.start()
results.get(), worker.join(), worker.exitcode
"""
    assert new.run(code, timeout=seconds(60)).check().value == ([4, 9], None, 0)
