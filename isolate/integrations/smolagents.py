"""An executor for smolagents' `CodeAgent`: the code runs in a sandbox, and its tools stay on the host."""

import sys
from collections.abc import Callable
from typing import Any, Self, Unpack

import attrs
from typing_extensions import override

from .. import Result, Sandbox, SandboxArguments, SandboxError
from ..backends import Backend
from ..errors import needs_extra

with needs_extra("smolagents"):
    from PIL import Image
    from smolagents.agent_types import AgentType
    from smolagents.local_python_executor import CodeOutput, InterpreterError, PythonExecutor
    from smolagents.utils import truncate_content

__all__ = ["IsolateExecutor"]

# Runs in the guest. An image crosses as bare pixels, so that the host parses no file of the guest's.
_PRELUDE = """
import sys

class FinalAnswer(BaseException):
    "Ends the step, past any `except Exception`."

def is_a(value, module, name):
    return isinstance(value, getattr(sys.modules.get(module), name, ()))

def drawn(figure):
    import io
    from PIL import Image
    figure.savefig(file := io.BytesIO(), format="png", bbox_inches="tight")
    return Image.open(file)

def pack(value):
    if is_a(value, "plotly.basedatatypes", "BaseFigure") or is_a(value, "altair", "TopLevelMixin"):
        return __import__("json").loads(value.to_json())
    if is_a(value, "matplotlib.axes", "Axes") or is_a(value, "seaborn.axisgrid", "Grid"):
        value = value.figure
    if is_a(value, "matplotlib.figure", "Figure"):
        value = drawn(value)
    if not is_a(value, "PIL.Image", "Image"):
        return value
    image = value if value.mode == "RGB" else value.convert("RGBA")
    return {"$image": (image.mode, image.size, image.tobytes())}

def unpack(value):
    if type(value) is not dict or list(value) != ["$image"]:
        return value
    from PIL import Image
    return Image.frombytes(*value["$image"])

def stand_in(name, parameters, doc):
    def tool(*arguments, **keywords):
        value = call(name, [pack(item) for item in arguments], {k: pack(v) for k, v in keywords.items()})
        if name == "final_answer":
            raise FinalAnswer
        return unpack(value)
    tool.__name__ = tool.__qualname__ = name
    tool.__doc__ = doc
    try:
        tool.__wrapped__ = eval(f"lambda {parameters}: None")  # where `inspect` finds a signature
    except SyntaxError:  # an input is not a Python name, or a required one follows an optional one
        pass
    return tool

main = vars(sys.modules["__main__"])
call = main["_smolagents_call"]
main.update({name: unpack(main[name]) for name in variables})
main.update({name: stand_in(name, *described) for name, described in tools.items()})
"""


class IsolateExecutor(PythonExecutor):  # type: ignore[misc]
    """Pass it as `CodeAgent(executor=...)`. The arguments are those of `Sandbox`.

    Attributes:
        sandbox: Where the code runs. One that is destroyed is replaced at the next step.
    """

    def __init__(self, backend: str | Backend | None = None, **arguments: Unpack[SandboxArguments]) -> None:
        arguments["tools"] = {**(arguments.get("tools") or {}), "_smolagents_call": self._call_tool}
        self._create: Callable[[], Sandbox] = lambda: Sandbox(backend, **arguments)
        self.sandbox = self._create()
        self.state = {"_print_outputs": ""}  # where the agent looks for the prints of a step that failed
        self._tools: dict[str, Any] = {}
        self._variables: dict[str, object] = {}
        self._answers: list[object] = []
        self._is_prepared = False

    @override
    def send_tools(self, tools: dict[str, Any]) -> None:
        self._tools = dict(tools)
        self._prepare({})

    @override
    def send_variables(self, variables: dict[str, Any]) -> None:
        packed = {name: _pack(value) for name, value in variables.items()}
        self._prepare(packed)
        self._variables |= packed

    @override
    def __call__(self, code_action: str) -> CodeOutput:
        self.state["_print_outputs"], self._answers = "", []
        try:
            if not self._is_prepared:
                self._prepare({})
            result = self.sandbox.run(code_action)
        except SandboxError as error:
            self._is_prepared = False
            raise InterpreterError(f"{error} Earlier files and variables are gone.") from error
        self._is_prepared = not result.state_lost
        logs = self.state["_print_outputs"] = _logs(result)
        if self._answers:
            return CodeOutput(output=self._answers[0], logs=logs, is_final_answer=True)
        if not result.ok:
            raise InterpreterError(str(attrs.evolve(result, stdout_bytes=b"", stderr_bytes=b"", outputs=[])))
        return CodeOutput(output=_last_output(result), logs=logs, is_final_answer=False)

    def cleanup(self) -> None:
        """Destroy the sandbox. Leaving `with CodeAgent(...)` calls this."""
        self.sandbox.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cleanup()

    def _prepare(self, variables: dict[str, object]) -> None:
        if not self.sandbox.alive:
            self.sandbox.close()
            self.sandbox, self._is_prepared = self._create(), False
        sent = variables if self._is_prepared else self._variables | variables
        # In a namespace of its own, since the model's code may give `list` or `type` another meaning.
        tools = {name: _described(tool) for name, tool in self._tools.items()}
        scope = {"tools": tools, "variables": list(sent)}
        result = self.sandbox.run(f"__import__('builtins').exec({_PRELUDE!r}, {scope!r})", variables=sent)
        if self._is_prepared and (result.state_lost or not result.ok):
            self._is_prepared = False
            self.sandbox.reset()
            self._prepare(variables)
        else:
            result.check()
        self._is_prepared = True

    def _call_tool(self, name: str, arguments: list[object], keywords: dict[str, object]) -> object:
        tool = self._tools[name]
        # A managed agent would take any argument of `run`, such as `max_steps`.
        for keyword in keywords.keys() - tool.inputs.keys():
            raise TypeError(f"{name}() has no argument {keyword!r}. It takes: {', '.join(tool.inputs)}")
        value = tool(*map(_unpack, arguments), **{key: _unpack(item) for key, item in keywords.items()})
        if name != "final_answer":
            return _pack(value)
        if not _is_printable(value):
            raise ValueError("the answer cannot be written as text")
        self._answers.append(value)
        return None


def _described(tool: Any) -> tuple[str, str]:
    """Its parameters and its docstring, from what the model is told anyway."""
    names = (f"{name}=None" if about.get("nullable") else name for name, about in tool.inputs.items())
    lines = "".join(f"\n    {name}: {about.get('description', '')}" for name, about in tool.inputs.items())
    return ", ".join(names), f"{tool.description}\n\nArgs:{lines}" if lines else str(tool.description)


def _pack(value: object) -> object:
    value = value.to_raw() if isinstance(value, AgentType) else value
    if not isinstance(value, Image.Image):
        return value
    image = value if value.mode == "RGB" else value.convert("RGBA")
    return {"$image": (image.mode, image.size, image.tobytes())}


def _unpack(value: object) -> object:
    match value:
        case {"$image": (("RGB" | "RGBA") as mode, (int(width), int(height)), bytes(pixels))}:
            # Pillow allocates before it looks at the data.
            if not 0 < width * height * len(mode) == len(pixels):
                raise ValueError("an image's size does not match its pixels")
            return Image.frombytes(mode, (width, height), pixels)
    return value


def _is_printable(value: object) -> bool:
    """The agent prints outside its own error handling, where a huge integer would end the run."""
    try:
        return isinstance(value, Image.Image) or str(value).encode() is not None
    except ValueError:
        return False


def _logs(result: Result) -> str:
    """The agent prints these on the caller's terminal, so they are escaped as a result's text is."""
    printed = f"{truncate_content(result.stdout + result.stderr)}\n".encode()
    return Result(stdout_bytes=printed, exit_code=0, reason="exit", usage=result.usage).to_text(sys.maxsize)


def _last_output(result: Result) -> object:
    if result.value is not None and len(result.outputs) == 1 and _is_printable(result.value):
        return result.value
    return str(attrs.evolve(result, stdout_bytes=b"", stderr_bytes=b"")) or None
