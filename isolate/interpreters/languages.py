"""How each language is started."""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Callable, Mapping
from typing import NamedTuple

from ..backends.support import bundle
from ..shared.messages import Launch
from . import literals


class Driver(NamedTuple):
    """How a language other than Python is run. `arguments` have its program load `file` from descriptor 242.

    `variables` and `env` spell those of a call in the language, for the driver to evaluate.
    """

    file: str
    programs: list[str]
    arguments: list[str]
    variables: Callable[[Mapping[str, object]], str]
    env: Callable[[Mapping[str, str]], str]


# On one line and in no function, so that a cell's lines count from 1 and its `declare` is global. The inner
# loop takes a stray `break`.
_BASH_LOOP = (
    'IFS= read -rd "" -u "${__isolate_from-242}" __isolate_code; eval "$__isolate_code"; exec 243<&-; '
    "while :; do __isolate_answer; __isolate_next; for __isolate_once in 1; do "
    """eval '__isolate_resume && :; '"$__isolate_env"' eval -- "$__isolate_code" """
    "<&$__isolate_input >&244 2>&245'; done; __isolate_last=$?; done"
)

DRIVERS = {
    "bash": Driver(
        "driver.bash",
        ["bash"],
        ["-c", _BASH_LOOP],
        literals.bash_variables,
        literals.bash_env,
    ),
    "javascript": Driver(
        "driver.js",
        ["node", "nodejs"],
        ["-e", "vm.runInThisContext(fs.readFileSync(242, 'utf8'), 'isolate:driver')((name) => import(name))"],
        literals.javascript_variables,
        literals.javascript,
    ),
    "r": Driver(
        "driver.R",
        ["Rscript"],
        ["-e", "local({driver=file('/dev/fd/242',raw=TRUE);eval(parse(driver))},new.env(parent=baseenv()))"],
        literals.r,
        literals.r,
    ),
}
# Every language, with the system package that has it.
PACKAGES = {
    "python": "python3",
    "bash": "bash",
    "javascript": "nodejs",
    "r": "r-base-core (R-core on Fedora, R on Alpine)",
}


def launch(language: str, env: Mapping[str, str] | None) -> Launch:
    """What the guest agent needs to start one, and to start it again."""
    how: Launch = {"package": bundle.pack_late("interpreters"), "env": env}
    if driver := DRIVERS.get(language):
        how["driver"] = _source(driver.file)
        how["programs"], how["arguments"] = driver.programs, driver.arguments
    return how


@functools.cache
def _source(name: str) -> str:
    return (pkgutil.get_data(__name__, name) or b"").decode().replace("\r\n", "\n")  # as Git may save it
