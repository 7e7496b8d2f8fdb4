"""Use a sandbox as a whole computer: `python examples/whole_computer.py IMAGE PORT [BACKEND]`.

IMAGE has PostgreSQL, gcc, gdb, psycopg and a checkout; `python -m tools.compat.computer` builds one. PORT is
that of a PostgreSQL on the host's loopback, which trusts the user `check`. It takes 4 GiB of free disk.
"""

import sys

from isolate import Limits, Network, Sandbox

QUERY = "import psycopg; psycopg.connect(database).execute('select current_user').fetchone()[0]"


def main(image, port, backend=None):
    with Sandbox(
        backend,
        image=image,
        as_built=True,
        syscalls="debug",
        limits=Limits(memory="512MiB", disk="4GiB"),
        network=Network(allow=[f"db.test:{port}"], hosts={"db.test": "127.0.0.1"}),
    ) as sb:
        sb.shell("service postgresql start", user="root").check()
        inside = sb.exec(["psql", "-tAc", "select current_user"], user="postgres")
        print("the image's database knows", inside.check().stdout.strip())

        sb.shell("head -c 3000000000 /dev/zero > ~/big", timeout=600).check()
        print("bytes on", sb.describe().storage, sb.shell("stat -c %s ~/big").check().stdout.strip())

        sb.shell("git mv src lib && gcc -g lib/total.c -o total").check()
        crash = sb.exec(["gdb", "-batch", "-ex", "run", "-ex", "print i", "./total"]).check()
        print(*crash.stdout.splitlines()[-3:], sep="\n")

        outside = sb.run(QUERY, variables={"database": f"postgresql://check@db.test:{port}/postgres"})
        print("the host's database knows", outside.check().value)


if __name__ == "__main__":
    main(*sys.argv[1:])
