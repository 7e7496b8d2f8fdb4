"""What an AI agent does in an episode: it fixes five bugs in a generated repository, tests, and takes a diff.

The script needs a `Workspace`, and checks every answer. An edit is a read and a write.
"""

import os
import subprocess
from collections.abc import Callable
from typing import NamedTuple

from tests.host import plant

AREAS = "billing", "catalog", "delivery", "orders", "pricing", "refunds", "search", "stock", "tax", "users"
BUGGY_AREAS = AREAS[::2]
MODULES, TESTED_MODULES, FUNCTIONS = 24, 4, 12
WRONG, RIGHT = "return abs(amount) * 0", "return amount * 100"


class Workspace(NamedTuple):
    """A copy of the repository, at whose top commands and paths start."""

    shell: Callable[[str], str]  # gives stdout, and raises if the command fails
    read: Callable[[str], str]
    write: Callable[[str, str], None]


def _module(area, number):
    text = f'"""Rules of {area}, part {number}."""\n\nimport decimal\n'
    for rate in range(FUNCTIONS):
        text += f'''

def charge_{rate}(items, discount=0):
    """What the items cost at rate {rate}, less the discount."""
    if discount < 0:
        raise ValueError("A discount in {area} cannot be negative.")
    total = sum(decimal.Decimal(price) * count for price, count in items)
    return max(total * {rate + number} - discount, 0)
'''
    if number == 0:
        text += f"\n\ndef {area}_cents(amount):\n    {WRONG if area in BUGGY_AREAS else RIGHT}\n"
    return text


def _tests(area, number):
    text = f"from shop.{area} import rules_{number}\n"
    for rate in range(5):
        check = f"rules_{number}.charge_{rate}([('1.5', 2)]) == {3 * (rate + number)}"
        text += f"\n\ndef test_charge_{rate}():\n    assert {check}\n"
    return text


def _files():
    yield "README.md", "# shop\n\n" + "".join(f"- [{area}](docs/{area}.md)\n" for area in AREAS)
    yield "CHANGES.md", "# Changes\n\n"
    yield ".gitignore", "__pycache__/\n.pytest_cache/\n"
    yield "pyproject.toml", '[tool.pytest.ini_options]\ntestpaths = ["tests"]\n'
    yield "shop/__init__.py", ""
    for area in AREAS:
        yield f"docs/{area}.md", f"# {area}\n\n`{area}_cents` turns euros into cents. Status: untested.\n"
        yield f"shop/{area}/__init__.py", ""
        yield from ((f"shop/{area}/rules_{n}.py", _module(area, n)) for n in range(MODULES))
        yield from ((f"tests/test_{area}_{n}.py", _tests(area, n)) for n in range(TESTED_MODULES))


FILES = dict(_files())


def make_repository(top):
    """With its objects packed, as a clone has them."""
    plant(top, FILES)
    git = ["git", "-C", top, "-c", "user.name=A", "-c", "user.email=a@example.com"]
    for words in ("init", "-q"), ("add", "."), ("commit", "-qm", "Open the shop"), ("gc", "-q"):
        subprocess.run([*git, *words], check=True, env={"PATH": os.defpath})
    return top


def _expect(answer, expected):
    assert answer == expected, f"{answer!r} is not {expected!r}"


def _fix(area, workspace, files):
    """Ten commands and ten file operations. `files` is what the workspace should hold."""
    module, tests, page = f"shop/{area}/rules_0.py", f"tests/test_{area}_0.py", f"docs/{area}.md"
    function, lines = f"{area}_cents", files[module].splitlines()

    def shell(command, expected):
        _expect(workspace.shell(command).splitlines(), expected)

    def listing(command, expected):
        _expect(sorted(workspace.shell(command).splitlines()), sorted(expected))

    def read(path):
        _expect(workspace.read(path), files[path])
        return files[path]

    def write(path, text):
        files[path] = text
        workspace.write(path, text)

    listing(f"ls shop/{area}", ["__init__.py", *(f"rules_{n}.py" for n in range(MODULES))])
    shell(f"grep -rn 'def {function}' --include='*.py' .", [f"./{module}:{len(lines) - 1}:{lines[-2]}"])
    shell(f"sed -n '{len(lines) - 20},$p' {module}", lines[-21:])
    shell(f"git log -3 --format=%s -- {module}", ["Open the shop"])
    listing(f"grep -rl {function} shop tests docs --exclude-dir=__pycache__", [module, page])
    found = [f"./tests/test_{area}_{n}.py" for n in range(TESTED_MODULES)]
    listing(f"find . -name 'test_{area}*.py' -not -path './.git/*'", found)
    shell(f"cat {tests}", files[tests].splitlines())
    for path in page, f"shop/{area}/rules_1.py", f"tests/test_{area}_1.py":
        read(path)

    write(module, read(module).replace(WRONG, RIGHT))
    shell(f"python -c 'from shop.{area}.rules_0 import {function}; print({function}(3))'", ["300"])
    write(tests, read(tests) + f"\n\ndef test_cents():\n    assert rules_0.{function}(3) == 300\n")
    refund = (
        f"from shop.{area} import rules_0\n\n\ndef test_refund():\n    assert rules_0.{function}(-1) < 0\n"
    )
    write(f"tests/test_{area}_refund.py", refund)
    write("CHANGES.md", read("CHANGES.md") + f"- `{function}` no longer gives 0.\n")
    shell(f"sed -i 's/untested/tested/' {page}", [])
    files[page] = files[page].replace("untested", "tested")
    listing("git status --short", [f"{' M' if path in FILES else '??'} {path}" for path in _edited(files)])


def _edited(files):
    return sorted(path for path in files if files[path] != FILES.get(path))


def play(workspace):
    files = dict(FILES)
    for area in BUGGY_AREAS:
        _fix(area, workspace, files)
    # Without the plugins that happen to be installed, whose imports would hide the differences.
    report = workspace.shell("PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 python -m pytest -q")
    count = sum(text.count("def test_") for text in files.values())
    _expect(report.splitlines()[-1].partition(" in ")[0], f"{count} passed")
    diff = workspace.shell("git add -N . && git diff").splitlines()
    _expect([line.removeprefix("+++ b/") for line in diff if line.startswith("+++ ")], _edited(files))
    _expect(diff.count(f"+    {RIGHT}"), len(BUGGY_AREAS))
