"""A small real job for each of Debian's programs. `python -m tools.compat.programs` installs them."""

import shutil
from typing import NamedTuple

from tools.runner import SYSTEM_PATH, packages, say


class Job(NamedTuple):
    """`script` runs under `bash -e` in an empty directory, and prints the same wherever it works."""

    packages: str
    script: str


_JAVA = """echo 'class A { public static void main(String[] a) throws Exception {
  System.out.println(java.security.MessageDigest.getInstance("SHA-256").digest().length);
  System.out.println(javax.net.ssl.SSLContext.getDefault().getProtocol()); } }' > A.java
"""
_C = """printf '#include <stdio.h>\\nint main(void) { puts("C"); }' > a.c\n"""
_PAGE = r"""echo '\documentclass{article}\begin{document}Hello $x^2$\end{document}' > a.tex""" + "\n"
_TREE = "mkdir -p tree/sub; echo text > tree/sub/file; ln -s sub/file tree/link\n"
_CONTROL = r"Maintainer: A <a@example.test>\n"

JOBS = {
    "java": Job("default-jdk-headless", _JAVA + "javac A.java; jar cfe a.jar A A.class; java -jar a.jar"),
    "keytool": Job(
        "default-jdk-headless", "keytool -list -cacerts -storepass changeit | grep -c trustedCert"
    ),
    "maven": Job(
        "maven",
        """echo '<project><modelVersion>4.0.0</modelVersion><groupId>a</groupId><artifactId>b</artifactId>
        <version>1</version></project>' > pom.xml
        mvn -B -v | grep 'Apache Maven'; mvn -B -o validate | grep BUILD""",
    ),
    "ant": Job(
        "ant default-jdk-headless",
        _JAVA
        + """echo '<project><javac srcdir="." includeantruntime="no"/></project>' > build.xml
        ant -q | grep BUILD; ls *.class""",
    ),
    # Its own sandbox takes user namespaces, so it runs as it does in any container.
    "chromium": Job(
        "chromium fonts-dejavu-core poppler-utils",
        """echo '<p id=p></p><script>p.textContent = "Answer " + 6 * 7</script>' > a.html
        chromium --headless --no-sandbox --disable-gpu --disable-background-networking --no-first-run \\
            --no-pdf-header-footer --print-to-pdf=a.pdf "file://$PWD/a.html"
        pdftotext a.pdf - | head -1""",
    ),
    "g++": Job(
        "g++", "echo 'int main() { try { throw 1; } catch (int) {} }' > a.cc; c++ a.cc; ./a.out; echo ran"
    ),
    "gfortran": Job("gfortran", "printf 'print *, 6 * 7\\nend\\n' > a.f90; gfortran a.f90; ./a.out"),
    "cmake": Job(
        "cmake gcc make",
        _C
        + """printf 'cmake_minimum_required(VERSION 3.10)\\n' > CMakeLists.txt
        printf 'project(a C)\\nadd_executable(a a.c)' >> CMakeLists.txt
        cmake -B out >&2; cmake --build out >&2; out/a""",
    ),
    "go": Job(
        "golang-go",
        """echo 'package main; import "os"; func main() { os.Stdout.WriteString("Go") }' > a.go
        go mod init example.test/hello; go install; ~/go/bin/hello""",
    ),
    "cargo": Job(
        "cargo", "cargo new -q --vcs none hello; cargo install -q --offline --path hello; ~/.cargo/bin/hello"
    ),
    "gem": Job(
        "ruby",
        """mkdir bin; echo 'puts 6 * 7' > bin/hello
        echo 'Gem::Specification.new("hello", "1") { |s| s.summary = "A"; s.authors = ["A"]
            s.executables = ["hello"] }' > a.gemspec
        gem build a.gemspec >&2; gem install --local --no-document hello-1.gem >&2; hello""",
    ),
    "npm": Job(
        "npm",
        """mkdir hello; printf '#!/usr/bin/env node\\nconsole.log(6 * 7)' > hello/a.js
        echo '{"name": "hello", "version": "1.0.0", "bin": "a.js"}' > hello/package.json
        npm install --global --offline --no-audit ./hello >&2; hello""",
    ),
    "php": Job("php-cli", 'php -m; php -r \'echo ctype_digit("42"), ini_get("short_open_tag");\''),
    "perl": Job("perl", 'perl -MJSON::PP -e \'print encode_json([scalar getservbyname("http", "tcp")])\''),
    "pdflatex": Job("texlive-latex-base poppler-utils", _PAGE + "pdflatex a.tex >&2; pdftotext a.pdf -"),
    "dvips and ghostscript": Job(
        "texlive-latex-base ghostscript poppler-utils",
        _PAGE + "latex a.tex >&2; dvips a.dvi; ps2pdf a.ps; pdfinfo a.pdf | grep Page",
    ),
    "R": Job(
        "r-base-core fonts-dejavu-core",
        """Rscript -e 'print(coef(lm(dist ~ speed, cars))); png("a.png"); plot(cars); invisible(dev.off())'
        cksum a.png""",
    ),
    "pandoc": Job("pandoc", "echo '# A *title*' | pandoc -o a.docx; pandoc a.docx -t html"),
    "dpkg-deb": Job(
        "fakeroot",
        _TREE
        + rf"""mkdir tree/DEBIAN
        printf 'Package: a0\nVersion: 1\nArchitecture: all\n{_CONTROL}Description: A\n' > tree/DEBIAN/control
        fakeroot sh -c 'chown -R nobody:users tree/sub; dpkg-deb -b tree a.deb >&2'
        dpkg-deb -c a.deb | cut -c-22""",
    ),
    "dpkg-query": Job("dpkg", "dpkg-query -W bash"),
    "dpkg-shlibdeps": Job(
        "dpkg-dev gcc",
        _C
        + rf"""gcc a.c; mkdir debian
        printf 'Source: a0\n{_CONTROL}\nPackage: a0\nArchitecture: any\n' > debian/control
        dpkg-shlibdeps -O a.out""",
    ),
    "rpmbuild": Job(
        "rpm",
        r"""printf 'Name: a\nVersion: 1\nRelease: 1\nSummary: A\nLicense: MIT\n' > a.spec
        printf '%%description\nA\n%%files\n' >> a.spec
        rpmbuild -bb --define "_topdir $PWD" --define "_tmppath $PWD" a.spec >&2; rpm -qp RPMS/*/*.rpm""",
    ),
    "archivers": Job(
        "zip unzip cpio rsync",
        _TREE
        + """zip -qry a.zip tree; unzip -qd z a.zip; find tree | cpio -pdm c; rsync -a tree r
        tar -cJf a.txz --owner=197609 tree; mkdir t; tar -C t -xf a.txz; cat {z,c,r,t}/tree/link""",
    ),
    "ffmpeg": Job(
        "ffmpeg fonts-dejavu-core",
        """ffmpeg -v error -f lavfi -i testsrc=d=0.2:s=64x64 -vf drawtext=text=A a.mp4
        ffprobe -v error -show_entries stream=codec_name,nb_frames a.mp4""",
    ),
    "imagemagick": Job(
        "imagemagick fonts-dejavu-core",
        "convert -font DejaVu-Sans label:Hello -resize 200% a.png; identify -format '%wx%h %#' a.png",
    ),
    "graphviz": Job("graphviz fonts-dejavu-core", "echo 'digraph { a -> b }' | dot -Tpng | cksum"),
    "sox": Job("sox", "sox -n a.flac synth 0.1 sine 440; soxi -s a.flac"),
    "sqlite3": Job("sqlite3", "sqlite3 a.db 'create table t(n); insert into t values (42); select n from t'"),
    "xmllint": Job("libxml2-utils", "echo '<a><b>1</b><b>2</b></a>' | xmllint --xpath 'sum(//b)' -"),
    "openssl": Job(
        "openssl",
        """openssl req -x509 -newkey ed25519 -nodes -subj /CN=a.test -keyout key -out a.pem
        openssl x509 -in a.pem -noout -subject""",
    ),
}


def main() -> None:
    wanted = {package for job in JOBS.values() for package in job.packages.split()}
    if shutil.which("npm", path=SYSTEM_PATH):  # Node's own packages bring it, and conflict with Debian's
        wanted.remove("npm")
    if missing := sorted(package for package in wanted if not packages.installed_version(package)):
        say(f"Installing system packages: {' '.join(missing)}")
        packages.update_lists()
        packages.as_root(*packages.APT, "install", "--yes", "--no-install-recommends", *missing)


if __name__ == "__main__":
    main()
