"""`multiprocessing`'s start methods "spawn" and "forkserver", for code that is in no file.

Their children import `__main__` again, by its path. Ours has none, so it travels with the data that a child
is prepared with. A script is run again as `__mp_main__`, as it is outside. Cells have no `__main__` guard and
cannot be run again, so a child is sent their functions and classes, and the variables that those name.
"""

from __future__ import annotations

import _ast
import marshal
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from types import CodeType
    from typing import Any

_DEFINITIONS = (_ast.ClassDef, _ast.FunctionDef, _ast.AsyncFunctionDef)
# Evaluated as the child unpickles, since nothing of ours can be imported there.
_CALL_BY_CODE = "type(lambda: 0)(__import__('marshal').loads(code), globals())(code, *arguments)"

_script: tuple[str, str] | None = None
# By name: the statement that made a class or a decorated function, after any `__future__` imports; and its
# cell. Those cannot be pickled.
_statements: dict[str, tuple[list[Any], str]] = {}
_running: list[Definitions] = []


def note_script(source: str, filename: str) -> None:
    global _script
    _script = source, filename


class Definitions:
    """Around a cell's run: notes which statements have defined what, even if it fails half way."""

    def __init__(self, tree: Any, filename: str, namespace: dict[str, Any]) -> None:
        self._filename, self._namespace = filename, namespace
        self._futures = [node for node in tree.body if getattr(node, "module", None) == "__future__"]
        self._before = [(name, node, id(namespace.get(name))) for name, node in _definitions(tree.body)]

    def __enter__(self) -> None:
        _running.append(self)

    def __exit__(self, *error: object) -> None:
        _running.clear()
        self.note()

    def note(self) -> None:
        for name, statement, before in self._before:
            value = self._namespace.get(name)
            if id(value) != before and callable(value) and self._may_have_made(statement, value):
                _statements[name] = [*self._futures, statement], self._filename

    def _may_have_made(self, statement: Any, value: Any) -> bool:
        """Where two branches define one class, its methods tell which was taken."""
        members = vars(value).values() if issubclass(type(value), type) else ()
        codes = [member.__code__ for member in members if type(member) is type(note_script)]
        lines = [code.co_firstlineno for code in codes if code.co_filename == self._filename]
        first = min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ())))
        return not lines or any(first <= line <= statement.end_lineno for line in lines)


def _definitions(statements: list[Any]) -> Iterator[tuple[str, Any]]:
    for statement in statements:
        if isinstance(statement, _DEFINITIONS):
            yield statement.name, statement
        elif isinstance(statement, _ast.Assign):
            if isinstance(statement.value, _ast.Call) and isinstance(statement.targets[0], _ast.Name):
                yield statement.targets[0].id, statement
        elif not isinstance(statement, _ast.Expr):
            for part in ("body", "handlers", "cases", "orelse", "finalbody"):
                yield from _definitions(getattr(statement, part, []))


def adapt(spawn: Any) -> None:
    """Once `multiprocessing.spawn` has been imported."""
    sys.modules["__mp_main__"] = sys.modules["__main__"]  # a preloaded one has noted the guest agent's
    usual = spawn.get_preparation_data

    def get_preparation_data(name: str) -> dict[str, Any]:
        data: dict[str, Any] = usual(name)
        if sys.modules["__main__"] is main:  # unless the code has put a module of its own there
            data.pop("init_main_from_path", None)
            data["main"] = _Main({**data, "log_to_stderr": False}, vars(main))
        return data

    main = sys.modules["__main__"]
    spawn.get_preparation_data = get_preparation_data


class _Main:
    """It is pickled while the child is being started, which is when locks and queues can be."""

    def __init__(self, data: dict[str, Any], namespace: dict[str, Any]) -> None:
        self._data, self._namespace = data, namespace

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = self._data, _script, {} if _script else _recipes(dict(self._namespace))
        return eval, (_CALL_BY_CODE, {"code": marshal.dumps(_make_main.__code__), "arguments": arguments})


def _recipes(namespace: dict[str, Any]) -> dict[str, tuple[str, bytes, set[str]]]:
    """By name: "pickle" or "code", the bytes that make the value, and the names that it needs."""
    for cell in list(_running):
        cell.note()
    waiting = [name for name, value in namespace.items() if callable(value) and _is_of_main(value)]
    recipes, seen = {}, {"__builtins__", "__name__"}
    while waiting:
        name = waiting.pop()
        if name in namespace and name not in seen:
            seen.add(name)
            if recipe := _recipe(name, namespace[name]):
                recipes[name] = recipe
                waiting += recipe[2]
    # `import xml.dom` binds only `xml`.
    mentioned = {name for _, _, needs in recipes.values() for name in needs}
    for name in recipes:
        if isinstance(package := namespace[name], type(sys)):
            prefix = f"{package.__name__}."
            inner = [other for other in list(sys.modules) if other.startswith(prefix)]
            used = [other for other in inner if mentioned.issuperset(other[len(prefix) :].split("."))]
            recipes[name] = "pickle", _pickled(name, _Import(package.__name__, used))[0], set()
    return recipes


class _Import:
    def __init__(self, name: str, submodules: list[str]) -> None:
        self._names = [*submodules, name]

    def __reduce__(self) -> tuple[Any, ...]:
        return eval, ("list(map(__import__('importlib').import_module, names))[-1]", {"names": self._names})


def _is_of_main(value: Any) -> bool:
    try:
        return bool(value.__module__ == "__main__")
    except Exception:
        return False


def _recipe(name: str, value: Any) -> tuple[str, bytes, set[str]] | None:
    try:
        return "pickle", *_pickled(name, value)
    except Exception:
        if name not in _statements or not (callable(value) and _is_of_main(value)):
            return None  # such as an open file. Only a child that uses it fails, with a NameError
    statements, filename = _statements[name]
    code = compile(_ast.Module(statements, []), filename, "exec", dont_inherit=True)
    return "code", marshal.dumps(code), set(_names(code))


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, type(code)):
            yield from _names(constant)


def _pickled(name: str, root: Any) -> tuple[bytes, set[str]]:
    """Modules go by name, and the cells' functions by value."""
    import io
    import pickle
    import types
    from multiprocessing.reduction import ForkingPickler

    main = vars(sys.modules["__main__"])
    needs: set[str] = set()

    class Pickler(ForkingPickler):
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, types.ModuleType):
                return _Import(value.__name__, []).__reduce__()
            if isinstance(value, types.FunctionType) and value.__globals__ is main:
                if (value is root and value.__qualname__ == name) or main.get(
                    value.__qualname__
                ) is not value:
                    needs.update(_names(value.__code__))
                    return _function_by_value(value)
            elif value is root and _is_of_main(value) and getattr(value, "__qualname__", None) == name:
                raise pickle.PicklingError("its pickle would only name it")
            return NotImplemented

    file = io.BytesIO()
    Pickler(file).dump(root)
    return file.getvalue(), needs


def _function_by_value(function: Any) -> tuple[Any, ...]:
    make = (
        "type(lambda: 0)(__import__('marshal').loads(code), vars(__import__('__main__')), None, None,"
        " tuple(map(__import__('types').CellType, contents)))"
    )
    contents = [cell.cell_contents for cell in function.__closure__ or ()]
    names = ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__")
    attributes = {name: getattr(function, name) for name in names}
    arguments = {"code": marshal.dumps(function.__code__), "contents": contents}
    return eval, (make, arguments), (vars(function), attributes)


def _make_main(code: bytes, data: dict[str, Any], script: tuple[str, str] | None, recipes: Any) -> None:
    """This runs in the child, where it has no globals."""
    import linecache
    import marshal
    import pickle
    import sys
    from multiprocessing import spawn

    spawn.prepare(data)
    main = type(sys)("__mp_main__" if script else "__main__")
    spawn.old_main_modules.append(sys.modules["__main__"])
    sys.modules["__main__"] = sys.modules["__mp_main__"] = main
    namespace, usual, begun = vars(main), spawn.get_preparation_data, set()

    class ForGrandchildren:
        def __reduce__(self) -> tuple[Any, ...]:
            call = "type(lambda: 0)(__import__('marshal').loads(code), globals())(code, *arguments)"
            return eval, (call, {"code": code, "arguments": (data, script, recipes)})

    def get_preparation_data(name: str) -> dict[str, Any]:
        kept = {key: value for key, value in usual(name).items() if key != "init_main_from_path"}
        return {**kept, "main": ForGrandchildren()}

    def define(name: str) -> Any:
        """Only what the child is asked for is made, so that it imports no more than it needs."""
        if name in recipes and name not in namespace and name not in begun:
            kind, payload, needs = recipes[name]
            begun.add(name)
            try:
                if kind == "code":
                    define_all(needs)
                    exec(marshal.loads(payload), namespace)
                else:
                    namespace[name] = pickle.loads(payload)
            finally:
                begun.remove(name)
            again = [*needs, *postponed]
            postponed.clear()
            define_all(again)
        if name not in namespace:
            raise AttributeError(f"module '__main__' has no attribute {name!r}")
        return namespace[name]

    def define_all(names: Any) -> None:
        for name in filter(recipes.__contains__, names):
            try:
                define(name)
            except Exception:
                postponed.add(name)  # it may need what is still being made

    postponed: set[str] = set()
    spawn.get_preparation_data = get_preparation_data
    if script:
        source, filename = script
        namespace["__file__"] = filename
        linecache.cache[filename] = (len(source), None, source.splitlines(True), filename)
        exec(compile(source, filename, "exec", dont_inherit=True), namespace)
    else:
        namespace["__getattr__"] = define
