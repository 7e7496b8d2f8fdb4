"""The project's checks. `tests/run` prepares the machine and then calls these."""

import os
import sys
from pathlib import Path

import nox

sys.path.insert(0, os.path.dirname(__file__))

from tools.runner import account
from tools.runner.packages import OLD_RUNSC

nox.options.default_venv_backend = "venv"
nox.options.reuse_venv = "yes"

PYPROJECT = nox.project.load_toml("pyproject.toml")
ROOT = os.geteuid() == 0
# Two plugins that come with langchain-tests stay out: anyio's runs the async tests, and nothing traces.
INTEGRATION_TESTS = ["-m", "pytest", "-p", "no:asyncio", "-p", "no:langsmith_plugin", "tests/integrations"]
SUITES = [*INTEGRATION_TESTS, "-o", "python_files=test_*_suite.py"]


def group(name: str) -> tuple[str, ...]:
    return nox.project.dependency_groups(PYPROJECT, name)


def pytest_env() -> dict[str, str]:
    env = {}
    if OLD_RUNSC.exists() and "ISOLATE_TEST_OLD_RUNSC" not in os.environ:
        env["ISOLATE_TEST_OLD_RUNSC"] = str(OLD_RUNSC)
    if os.environ.get("CI"):
        env["ISOLATE_TEST_REQUIRE_ALL"] = "1"
    return env


def backends(default: str) -> dict[str, str]:
    return {"ISOLATE_TEST_BACKENDS": os.environ.get("ISOLATE_TEST_BACKENDS") or default}


@nox.session
def lint(session: nox.Session) -> None:
    """Run ruff on everything, and strict mypy on the source but for the adapters."""
    session.install("-e", ".", *group("lint"))
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy")


def main_tests(session: nox.Session) -> list[str]:
    """`tests/run` has two sessions going at once, so each takes half of the cores."""
    workers = len(os.sched_getaffinity(0)) // 2
    options = ["-m", "not lab and not lab_full", "-n", str(workers if workers > 1 else 0), "--durations=15"]
    return ["-m", "pytest", *options, *session.posargs]


@nox.session
def tests(session: nox.Session) -> None:
    """Run pytest."""
    session.install("-e", ".", *group("test"))
    session.run("python", *main_tests(session), env=pytest_env())


@nox.session(name="tests-user", default=ROOT, venv_backend="none")
def tests_user(session: nox.Session) -> None:
    """Let root run the same tests as an ordinary user, who alone has the rootless engines."""
    if not ROOT:
        session.skip("You are an ordinary user, so the session `tests` does this.")
    as_ordinary_user(session, "test", main_tests(session), pytest_env())


@nox.session(venv_backend="uv|venv")  # pip takes minutes over these 170 packages
def integrations(session: nox.Session) -> None:
    """Check the adapters against the real frameworks: strict mypy, then the tests and the outside suites."""
    extras = ",".join(PYPROJECT["project"]["optional-dependencies"].keys() - {"firecracker"})
    session.install("-e", f".[{extras}]", *group("integrations"))
    session.run("mypy", *Path("isolate/integrations").rglob("*.py"), *Path("isolate/notebook").glob("*.py"))
    # uv does not compile what it installs, and each process would compile the frameworks anew.
    env = {**pytest_env(), **backends("process,gvisor"), "PYTHONDONTWRITEBYTECODE": None}
    session.run("python", *INTEGRATION_TESTS, *session.posargs, env=env)


def in_the_lab(session: nox.Session, markers: str) -> None:
    session.install("-e", ".[firecracker]", *group("test"))
    # The lab sees the checkout read-only, and compiling there is slow.
    env = {**pytest_env(), "PYTHONDONTWRITEBYTECODE": None}
    session.run("python", "-m", "compileall", "-q", "isolate", env=env)
    session.run("python", "-m", "pytest", "-m", markers, *session.posargs, env=env)


@nox.session(default=False, venv_backend="uv|venv")
def jupyterlab(session: nox.Session) -> None:
    """Check in JupyterLab, under the Chromium on PATH, that sandboxed code runs no script in the page."""
    session.install("-e", ".[jupyter]", *group("jupyterlab"))
    check = "tests/integrations/check_jupyterlab.py"
    session.run("python", "-m", "pytest", "-s", check, *session.posargs, env=pytest_env())


@nox.session
def lab(session: nox.Session) -> None:
    """Run the tests that boot a kernel under QEMU, as far as CI has time for them."""
    in_the_lab(session, "lab")


@nox.session(name="lab-full", default=False)
def lab_full(session: nox.Session) -> None:
    """Run all of them, with the whole conformance suite on Firecracker. It takes hours."""
    in_the_lab(session, "lab or lab_full")


@nox.session(name="lab-suites", default=False, venv_backend="uv|venv")
def lab_suites(session: nox.Session) -> None:
    """Run the frameworks' own suites on Firecracker, in the lab."""
    # The lab cannot write bytecode, and would compile the frameworks at every import.
    session.install("-e", ".", *group("integrations"), env={"UV_COMPILE_BYTECODE": "1"})
    # Its exact pins conflict with the frameworks', and its client needs only this.
    session.install("--no-deps", "firecracker-python", "requests-unixsocket")
    lab = ["tools/lab/run", "--firecracker", "--memory=6144", "--timeout=7200"]
    lab += (f"--env=ISOLATE_TEST_{s}" for s in ("BACKENDS=firecracker", "REQUIRE_ALL=1", "SLOWDOWN=30"))
    session.run("python", *lab, "--", "python", *SUITES, "--timeout=1800", *session.posargs)


def as_ordinary_user(
    session: nox.Session, needs: str, args: list[str], env: dict[str, str], plugin: str = ""
) -> None:
    requirements = [*group(needs), *filter(None, [plugin])]
    if not ROOT:
        session.install("-e", ".", *requirements)
        session.run("python", *args, env=env)
        return
    with account.start_python(session.name if plugin else needs, requirements, args, env) as process:
        if process.wait():
            session.error(f"It failed with status {process.returncode}")


@nox.session(default=False)
def engines(session: nox.Session) -> None:
    """Run the whole conformance suite on rootless Podman and rootless Docker."""
    env = {**pytest_env(), "ISOLATE_TEST_BACKENDS": "podman,docker"}
    as_ordinary_user(session, "test", ["-m", "pytest", "tests/conformance", *session.posargs], env)


@nox.session(default=False)
def bubblewrap(session: nox.Session) -> None:
    """Install the example of a third party's backend, and run the whole conformance suite on it."""
    env = {"ISOLATE_TEST_BACKENDS": "bubblewrap", "ISOLATE_TEST_REQUIRE_ALL": "1"}
    args = ["-m", "pytest", "tests/conformance", *session.posargs]
    as_ordinary_user(session, "test", args, env, plugin="./examples/bubblewrap")


@nox.session(default=False, venv_backend="none")
def fresh(session: nox.Session) -> None:
    """Run ./try and tests/run in a new Debian root with only Python and git. Arguments go to tests/run."""
    session.run(sys.executable, "-m", "tools.runner.fresh", *session.posargs)


@nox.session(default=False)
def suites(session: nox.Session) -> None:
    """Run the frameworks' own suites on rootless Podman and rootless Docker."""
    args = [*SUITES, *session.posargs]
    as_ordinary_user(session, "integrations", args, {**pytest_env(), **backends("podman,docker")})


@nox.session(default=False)
def fuzz(session: nox.Session) -> None:
    """Run atheris on each of our parsers, as an ordinary user. Arguments: [SECONDS] [TARGET...]."""
    as_ordinary_user(session, "fuzz", ["-m", "tools.fuzz", *session.posargs], {})


@nox.session(default=False)
def compat(session: nox.Session) -> None:
    """Run ordinary software inside. A first argument picks one part: software, pythons or cpython."""
    part, *options = session.posargs or [None]
    if part not in (None, "software", "pythons", "cpython"):
        session.error("Name one of software, pythons and cpython, or nothing for all.")
    env = pytest_env()
    if part in (None, "software"):
        as_ordinary_user(session, "compat", ["-m", "pytest", "tools/compat/check_software.py", *options], env)
    if part in (None, "pythons"):  # as whoever has pyenv
        session.install("-e", ".", *group("compat"))
        session.run("python", "-m", "pytest", "tools/compat/check_pythons.py", *options, env=env)
    if part in (None, "cpython"):
        session.run("python", "-m", "tools.compat.suite")
        as_ordinary_user(session, "compat", ["-m", "tools.compat.cpython", *options], env)


def as_both_users(session: nox.Session, args: list[str], env: dict[str, str]) -> None:
    """Only root has cgroups on every host, and only an ordinary user has rootless engines."""
    if ROOT:
        session.install("-e", ".", *group("test"))
        session.run("python", *args, env=env)
    as_ordinary_user(session, "test", args, env)


@nox.session(default=False)
def faults(session: nox.Session) -> None:
    """Cause every fault on every backend, at many more points than CI does."""
    args = ["-m", "pytest", "tests/faults", "--timeout=600", *session.posargs]
    as_both_users(session, args, {**pytest_env(), "ISOLATE_TEST_FAULTS": "1"})


@nox.session(default=False)
def soak(session: nox.Session) -> None:
    """Open thousands of sandboxes and make 100,000 calls, and check that nothing grows."""
    as_both_users(session, ["-m", "tools.soak", *session.posargs], {})


@nox.session(default=False)
def bench(session: nox.Session) -> None:
    """Run the benchmarks, always as an ordinary user."""
    as_ordinary_user(session, "bench", ["-m", "tools.benchmarks", *session.posargs], {})
