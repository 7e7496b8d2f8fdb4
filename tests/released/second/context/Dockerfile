FROM scratch
COPY --chown=70:50 --chmod=640 <<gone <<kept /srv/
old
gone
as built
kept
