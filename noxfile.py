"""The project's checks. `tests/run` prepares the machine and then calls these."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import nox

sys.path.insert(0, os.path.dirname(__file__))

from tools.runner import COMPILE, MissingError, account, conda, tally, venvs, windows
from tools.runner.packages import OLD_RUNSC

nox.options.default_venv_backend = "venv"
nox.options.reuse_venv = "yes"
nox.options.sessions = ["lint", "docs", "tests"]

PYPROJECT = nox.project.load_toml("pyproject.toml")
ROOT = os.geteuid() == 0
# A distribution's Python is built with optimisations that pyenv's lacks, which tells in the longest sessions.
_IS_RECENT = venvs.SYSTEM_PYTHON.resolve().name >= "python3.11"
FAST_PYTHON = str(venvs.SYSTEM_PYTHON) if _IS_RECENT and "PYTHON" not in os.environ else None
# The account that root hands over to may be unable to read any but the system's.
ORDINARY_PYTHON = venvs.SYSTEM_PYTHON if ROOT else Path(FAST_PYTHON or sys.executable)
PYTEST = ["-m", "pytest", "-p", "tools.runner.tally", "--durations=10"]
MAIN_TESTS = [*PYTEST, "-m", "not lab and not lab_full and not windows"]
# Two plugins that come with langchain-tests stay out: anyio's runs the async tests, and nothing traces.
INTEGRATION_TESTS = [*PYTEST, "-p", "no:asyncio", "-p", "no:langsmith_plugin", "tests/integrations"]
PODS = Path("tests/kubernetes/check_pods.py")
SUITES = [*INTEGRATION_TESTS, "-o", "python_files=test_*_suite.py"]
HARBOR_ADAPTER = sorted(Path("isolate/integrations").glob("*harbor*.py"))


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


def install(session: nox.Session, *requirements: str) -> None:
    session.run_install(*venvs.install_command(f"{session.bin}/python"), *requirements, external=True)
    session.run_install("python", *COMPILE)


def as_ordinary_user(
    session: nox.Session,
    needs: str,
    args: Sequence[str],
    env: dict[str, str],
    *,
    plugins: Sequence[str] = (),
    version: str = "",
) -> None:
    """Run `python ARGS` with the group `needs`, on the system's Python or on conda-forge's `version`."""
    python = conda.python(version) if version else ORDINARY_PYTHON
    name = "-".join(filter(None, [needs, version, *(Path(plugin).name for plugin in plugins)]))
    with venvs.prepared(name, [*group(needs), *plugins], python) as venv:
        if "--install-only" in sys.argv:
            return
        if ROOT:
            with account.start_python(venv, args, env) as process:
                status = process.wait()
        else:
            env = {**os.environ, "PATH": f"{venv}/bin:{os.environ['PATH']}", **env}
            subprocess.run([venv / "bin/python", *COMPILE])
            status = subprocess.run([venv / "bin/python", *args], env=env).returncode
    if status:
        session.error(f"It failed with status {status}")


def cannot_run(session: nox.Session, error: MissingError) -> None:
    if os.environ.get("CI"):
        session.error(str(error))
    if path := os.environ.get(tally.VARIABLE):
        tally.record(Path(path), tally.Outcome("skipped", session.name, str(error)))
    session.skip(str(error))


@nox.session
def lint(session: nox.Session) -> None:
    """Run ruff on everything, and strict mypy on the source but for the adapters."""
    install(session, "-e", ".", *group("lint"))
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy")


@nox.session
def docs(session: nox.Session) -> None:
    """Build the manual as a site, and fail on any warning."""
    install(session, *group("docs"))
    with tempfile.TemporaryDirectory() as site:
        session.run("mkdocs", "build", "--strict", "--site-dir", site)


@nox.session
def tests(session: nox.Session) -> None:
    """Run pytest."""
    install(session, "-e", ".", *group("test"))
    session.run("python", *MAIN_TESTS, *session.posargs, env=pytest_env())


@nox.session(name="tests-user", venv_backend="none")
def tests_user(session: nox.Session) -> None:
    """Run pytest as an ordinary user, who alone has the rootless engines."""
    as_ordinary_user(session, "test", [*MAIN_TESTS, *session.posargs], pytest_env())


@nox.session(venv_backend="none")
@nox.parametrize("version", [nox.param(version, id=version) for version in ("3.12", "3.13", "3.14")])
def pythons(session: nox.Session, version: str) -> None:
    """Run the conformance suite on a later Python, from conda-forge."""
    args = [*MAIN_TESTS, "tests/conformance", *session.posargs]
    try:
        as_ordinary_user(session, "test", args, {**pytest_env(), **backends("process")}, version=version)
    except MissingError as error:
        cannot_run(session, error)


@nox.session(name="windows", venv_backend="none")
def under_wine(session: nox.Session) -> None:
    """Check under Wine that the package imports on Windows, and that its client works against Linux."""
    try:
        windows.prepare()
    except MissingError as error:
        cannot_run(session, error)
    with venvs.prepared("test", group("test"), ORDINARY_PYTHON) as venv:
        args = [*PYTEST, "tests/test_windows.py", *session.posargs]
        session.run(venv / "bin/python", *args, env=pytest_env())


@nox.session(python=FAST_PYTHON)
def integrations(session: nox.Session) -> None:
    """Check the adapters against the real frameworks: strict mypy, then the tests and the outside suites."""
    extras = ",".join(sorted(PYPROJECT["project"]["optional-dependencies"].keys() - {"firecracker"}))
    install(session, "-e", f".[{extras}]", *group("integrations"))
    adapters = [*Path("isolate/integrations").rglob("*.py"), *Path("isolate/notebook").glob("*.py")]
    adapters = [path for path in adapters if path not in HARBOR_ADAPTER]
    # With a cache of its own, since `lint` sees other packages, and may be running.
    session.run("mypy", f"--cache-dir={session.cache_dir}/mypy", *adapters)
    env = {**pytest_env(), **backends("process,gvisor")}
    session.run("python", *INTEGRATION_TESTS, *session.posargs, env=env)


@nox.session(venv_backend="none")
def harbor(session: nox.Session) -> None:
    """Check the adapter for Harbor, which needs Python 3.12: strict mypy, then tasks of our own."""
    env = {**pytest_env(), **backends("process,gvisor"), "HARBOR_TELEMETRY": "0"}
    mypy = ["-m", "mypy", f"--cache-dir={os.devnull}", *map(str, HARBOR_ADAPTER)]
    try:
        for args in mypy, [*PYTEST, "tests/integrations/check_harbor.py", *session.posargs]:
            as_ordinary_user(session, "harbor", args, env, version="3.12")
    except MissingError as error:
        cannot_run(session, error)


def in_the_lab(session: nox.Session, markers: str) -> None:
    install(session, "-e", ".[firecracker]", *group("test"))
    session.run_install("python", "-m", "tools.lab.prepare")
    session.run("python", *PYTEST, "-m", markers, *session.posargs, env=pytest_env())


@nox.session
def kubernetes(session: nox.Session) -> None:
    """Check the chart and the replicas on a real API server, from conda-forge."""
    install(session, "-e", ".[kubernetes]", *group("test"), "e2b<3", "e2b-code-interpreter<3")
    checks = sorted(set(Path("tests/kubernetes").glob("check_*.py")) - {PODS})
    session.run("python", *PYTEST, *checks, *session.posargs, env=pytest_env())


@nox.session(name="kubernetes-pods")
def kubernetes_pods(session: nox.Session) -> None:
    """Build the server's image, and run each preset's pod under a kubelet in the lab. It takes root."""
    install(session, "-e", ".[firecracker]", *group("test"))
    session.run("python", *PYTEST, PODS, *session.posargs, env=pytest_env())


@nox.session
def jupyterlab(session: nox.Session) -> None:
    """Check in JupyterLab, under the Chromium on PATH, that sandboxed code runs no script in the page."""
    install(session, "-e", ".[jupyter]", *group("jupyterlab"))
    check = "tests/integrations/check_jupyterlab.py"
    session.run("python", *PYTEST, "-s", check, *session.posargs, env=pytest_env())


@nox.session(python=FAST_PYTHON)
def lab(session: nox.Session) -> None:
    """Run the tests that boot a kernel under QEMU, but for the longest."""
    in_the_lab(session, "lab")


@nox.session(name="lab-full", python=FAST_PYTHON)
def lab_full(session: nox.Session) -> None:
    """Run all of them, with the whole conformance suite on Firecracker. It takes hours."""
    in_the_lab(session, "lab or lab_full")


@nox.session(name="lab-suites", python=FAST_PYTHON)
def lab_suites(session: nox.Session) -> None:
    """Run the frameworks' own suites on Firecracker, in the lab."""
    install(session, "-e", ".", *group("integrations"))
    # Its exact pins conflict with the frameworks', and its client needs only this.
    install(session, "--no-deps", "firecracker-python", "requests-unixsocket")
    lab = ["tools/lab/run", "--firecracker", "--memory=6144", "--timeout=7200"]
    lab += (f"--env=ISOLATE_TEST_{s}" for s in ("BACKENDS=firecracker", "REQUIRE_ALL=1", "SLOWDOWN=30"))
    session.run("python", *lab, "--", "python", *SUITES, "--timeout=1800", *session.posargs)


@nox.session(venv_backend="none")
def engines(session: nox.Session) -> None:
    """Run the whole conformance suite on rootless Podman and rootless Docker."""
    env = {**pytest_env(), "ISOLATE_TEST_BACKENDS": "podman,docker"}
    as_ordinary_user(session, "test", [*PYTEST, "tests/conformance", *session.posargs], env)


@nox.session(venv_backend="none")
def client(session: nox.Session) -> None:
    """Run the conformance suite, or the files of it that are named, through `Client` and the service."""
    args = [*PYTEST, "-p", "tests.conformance.through_client", *(session.posargs or ["tests/conformance"])]
    as_ordinary_user(session, "test", args, {**pytest_env(), **backends("process")})


@nox.session(venv_backend="none")
def bubblewrap(session: nox.Session) -> None:
    """Install the example of a third party's backend, and run the whole conformance suite on it."""
    env = {"ISOLATE_TEST_BACKENDS": "bubblewrap", "ISOLATE_TEST_REQUIRE_ALL": "1"}
    args = [*PYTEST, "tests/conformance", *session.posargs]
    as_ordinary_user(session, "test", args, env, plugins=["./examples/bubblewrap"])


@nox.session(venv_backend="none")
def fresh(session: nox.Session) -> None:
    """Run ./try and tests/run in a new Debian root with only Python and git. Arguments go to tests/run."""
    session.run(sys.executable, "-m", "tools.runner.fresh", *session.posargs)


@nox.session(venv_backend="none")
def suites(session: nox.Session) -> None:
    """Run the frameworks' own suites on rootless Podman and rootless Docker."""
    args = [*SUITES, *session.posargs]
    as_ordinary_user(session, "integrations", args, {**pytest_env(), **backends("podman,docker")})


@nox.session(venv_backend="none")
def fuzz(session: nox.Session) -> None:
    """Run atheris on each of our parsers, as an ordinary user. Arguments: [SECONDS] [TARGET...]."""
    as_ordinary_user(session, "fuzz", ["-m", "tools.fuzz", *session.posargs], {})


@nox.session
def compat(session: nox.Session) -> None:
    """Run ordinary software inside. An argument picks software, programs, clients, pythons or cpython."""
    part, *options = session.posargs or [None]
    if part not in (None, "software", "programs", "clients", "pythons", "cpython"):
        session.error("Name one of software, programs, clients, pythons and cpython, or nothing for all.")
    env = pytest_env()
    if part in (None, "software"):
        session.run("python", "-m", "tools.compat.computer")
        checks = [f"tools/compat/check_{name}.py" for name in ("software", "debuggers", "as_built")]
        as_ordinary_user(session, "compat", [*PYTEST, *checks, *options], env)
    if part in (None, "programs"):
        session.run("python", "-m", "tools.compat.programs")
        as_ordinary_user(session, "compat", [*PYTEST, "tools/compat/check_programs.py", *options], env)
    if part in (None, "clients"):
        session.run("python", "-m", "tools.compat.programs")
        install(session, "-e", ".", *group("compat"))
        session.run("python", "-m", "tools.compat.check_clients")
        session.run("python", "-m", "tools.compat.computer")
        as_ordinary_user(session, "compat", [*PYTEST, "tools/compat/check_clients.py", *options], env)
    if part in (None, "pythons"):  # as whoever has pyenv
        install(session, "-e", ".", *group("compat"))
        session.run("python", *PYTEST, "tools/compat/check_pythons.py", *options, env=env)
    if part in (None, "cpython"):
        session.run("python", "-m", "tools.compat.suite")
        as_ordinary_user(session, "compat", ["-m", "tools.compat.cpython", *options], env)


@nox.session(venv_backend="none")
def buildah(session: nox.Session) -> None:
    """Compare what each of our Dockerfiles builds with what rootless buildah builds."""
    env = {**pytest_env(), **backends("process,gvisor,podman,docker")}  # landlock takes no image
    as_ordinary_user(session, "test", [*PYTEST, "tools/compat/check_buildah.py", *session.posargs], env)


def as_both_users(session: nox.Session, args: list[str], env: dict[str, str]) -> None:
    """Only root has cgroups on every host, and only an ordinary user has rootless engines."""
    if ROOT:
        install(session, "-e", ".", *group("test"))
        session.run("python", *args, env=env)
    as_ordinary_user(session, "test", args, env)


@nox.session
def faults(session: nox.Session) -> None:
    """Cause every fault on every backend, at many more points than CI does."""
    args = [*PYTEST, "tests/faults", "--timeout=600", *session.posargs]
    as_both_users(session, args, {**pytest_env(), "ISOLATE_TEST_FAULTS": "1"})


@nox.session
def soak(session: nox.Session) -> None:
    """Check that nothing grows, over 100,000 `sandboxes` and an hour of the `service`, or the one named."""
    args = ["-m", "tools.soak", *session.posargs]
    if "service" in args:
        as_ordinary_user(session, "test", args, {})
    else:
        as_both_users(session, args, {})


@nox.session(venv_backend="none")
def package(session: nox.Session) -> None:
    """Install from a built wheel and from a git URL, plain and with extras, and use each install."""
    session.run(sys.executable, "-m", "tools.package")


@nox.session(venv_backend="none")
def bench(session: nox.Session) -> None:
    """Run the benchmarks, always as an ordinary user."""
    as_ordinary_user(session, "bench", ["-m", "tools.benchmarks", *session.posargs], {})
