"""The files of ours that an image's own are added to. Whoever can read the image does that."""

MERGED = ("/etc/passwd", "/etc/group", "/etc/gitconfig")


def merge(path: str, ours: str, theirs: str) -> str:
    if path != "/etc/gitconfig":
        taken = {line.partition(":")[0] for line in ours.splitlines()}
        theirs = "".join(f"{line}\n" for line in theirs.splitlines() if line.partition(":")[0] not in taken)
    return ours + theirs
