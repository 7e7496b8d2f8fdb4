"""Common programs and libraries, each doing real work in every backend."""

import pytest

from tests.waiting import seconds

PROGRAMS = {
    "numpy": """
import numpy as np
a = np.random.default_rng(0).normal(size=(300, 300))
np.save("a.npy", a)
assert np.allclose(np.load("a.npy", mmap_mode="r") @ np.linalg.inv(a), np.eye(300))
""",
    "pandas": """
import pandas as pd
days = pd.date_range("2024-01-01", periods=100, tz="Europe/Paris")
pd.DataFrame({"day": days, "key": [0, 1] * 50, "n": range(100)}).to_csv("table.csv.gz")
assert pd.read_csv("table.csv.gz").groupby("key").n.sum().tolist() == [2450, 2500]
""",
    "matplotlib": """
import matplotlib.pyplot as plt
plt.plot([1, 4, 9]), plt.title("$x^2$"), plt.savefig("plot.png"), plt.savefig("plot.pdf")
assert plt.imread("plot.png").std() > 0 and open("plot.pdf", "rb").read(4) == b"%PDF"
""",
    "scikit-learn": """
import os, warnings
warnings.simplefilter("error", UserWarning)  # joblib only warns when it falls back to one process
import joblib
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import cross_val_score
x, y = make_classification(8000, random_state=0)  # large enough for joblib to share it by a mapped file
assert cross_val_score(RandomForestClassifier(5, n_jobs=2), x, y, cv=2, n_jobs=2).mean() > 0.8
assert os.getpid() not in joblib.Parallel(n_jobs=2)(joblib.delayed(os.getpid)() for _ in range(4))
""",
    # Debian's package of CPython's tests leaves out those of sqlite3.
    "sqlite3": """
import multiprocessing, sqlite3
def add(mode):
    with sqlite3.connect(mode, timeout=60, isolation_level=None) as db:
        for _ in range(50):
            db.execute("update counter set n = n + 1")
for mode in "wal", "delete":
    db = sqlite3.connect(mode)
    assert db.execute(f"pragma journal_mode = {mode}").fetchone() == (mode,)
    db.executescript("create table counter(n); insert into counter values (0); vacuum")
    db.close()
    writers = [multiprocessing.get_context("fork").Process(target=add, args=[mode]) for _ in range(3)]
    [writer.start() for writer in writers], [writer.join() for writer in writers]
    assert sqlite3.connect(mode).execute("select n from counter").fetchone() == (150,)
""",
}

SCRIPTS = {
    "pytest": """
cat > test_it.py <<END
def test_good(tmp_path, capfd): (tmp_path / "file").write_text("text")
def test_bad(): assert [1] == [2]
END
python -m pytest -n 2 > report || true
grep '1 failed, 1 passed' report
""",
    "git": """
git init -q -b main first && cd first
git config user.name Someone && git config user.email someone@example.test
echo one > file && git add . && git commit -qm One
git checkout -qb side && echo two > other && git add . && git commit -qm Two
git checkout -q main && git merge -q side && git gc -q && git fsck
cd .. && git clone -q first second && test "$(cat second/other)" = two
""",
    "gcc and make": """
echo 'int answer(void) { return 42; }' > lib.c
printf '#include <stdio.h>\\nint answer(void);\\nint main(void) { printf("%%d", answer()); }' > main.c
printf 'main: main.o lib.so\\n\\tgcc -o $@ main.o ./lib.so\\n' > Makefile
printf 'lib.so: lib.c\\n\\tgcc -shared -o $@ $<' >> Makefile
make -j2 && test "$(./main)" = 42
""",
    "node": """
cat > main.js <<END
const { Worker } = require("worker_threads"), fs = require("fs"), { execSync } = require("child_process");
const worker = new Worker("require('worker_threads').parentPort.postMessage(6 * 7)", { eval: true });
worker.on("message", async n => {
  await fs.promises.writeFile("answer", require("zlib").gzipSync(String(n)));
  console.log(execSync("gunzip < answer").toString());
});
END
test "$(node main.js)" = 42
""",
}

pytestmark = pytest.mark.timeout(seconds(400))


@pytest.mark.parametrize("fresh", [False, True], ids=["cell", "script"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_library(make, name, fresh):
    make().run(PROGRAMS[name], fresh=fresh).check()


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_program(make, name):
    # `set -e` would pass over a failure in the middle of a line.
    script = SCRIPTS[name].replace(" && ", "\n")
    make().shell(f"set -e\n{script}").check()
