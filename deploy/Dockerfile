# The image of `isolate serve`. Build it at the top of the repository:
#
#   docker build -f deploy/Dockerfile -t isolate .
#   docker build -f deploy/Dockerfile -t isolate --target firecracker --build-context vmm=DIR .
#
# DIR holds the programs `firecracker` and `jailer` of a release.

# Debian 13 or later, whose packages include gVisor.
ARG BASE=debian:13-slim

FROM ${BASE} AS system
# Sandboxes without an image see these programs too. runsc is for `gvisor`, and skopeo pulls images.
ARG PACKAGES="runsc skopeo"
RUN apt-get update \
    && apt-get install --yes --no-install-recommends \
        ca-certificates libseccomp2 python3 python3-venv tini ${PACKAGES} \
    && apt-get distclean \
    && useradd --uid 1000 --key SUB_UID_COUNT=0 --key SUB_GID_COUNT=0 --home-dir /var/cache/isolate isolate \
    && install -d -o isolate -g isolate /var/cache/isolate /var/lib/isolate \
    && python3 -m venv /opt/isolate

FROM system AS installed
# Python packages for sandboxes, such as "pandas matplotlib".
ARG REQUIREMENTS=""
RUN --mount=source=isolate,target=/source/isolate \
    --mount=source=pyproject.toml,target=/source/pyproject.toml \
    --mount=source=README.md,target=/source/README.md \
    /opt/isolate/bin/pip install --no-cache-dir "/source[server,kubernetes]" ${REQUIREMENTS}
ENV PATH=/opt/isolate/bin:/usr/local/bin:/usr/sbin:/usr/bin HOME=/var/cache/isolate LANG=C.UTF-8
EXPOSE 8700
# tini reaps the helpers that outlive their parents.
ENTRYPOINT ["tini", "--", "isolate"]
CMD ["serve", "--state", "/var/lib/isolate/state"]

FROM installed AS firecracker
COPY --from=vmm firecracker jailer /usr/local/bin/
# The kernel is only unpacked, since nothing here boots from it. pip would obey the client's exact pins.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends busybox-static e2fsprogs squashfs-tools \
    && cd /tmp \
    && apt-get download $(apt-cache depends linux-image-cloud-$(dpkg --print-architecture) | grep -o 'linux-image-[0-9].*') \
    && dpkg-deb --extract linux-image-*.deb / \
    && ln -s /boot/vmlinuz-* /vmlinuz \
    && rm linux-image-*.deb \
    && apt-get distclean \
    && pip install --no-cache-dir lz4 requests-unixsocket \
    && pip install --no-cache-dir --no-deps firecracker-python==0.0.5
USER 1000:1000

FROM installed AS server
USER 1000:1000
