# Python, pytest and git: enough for Code-v0, Math-v0, and the built-in tasks of Terminal-v0 and SWE-v0.
#   docker build -t agentgym-python sandboxes/python
ARG BASE=debian:bookworm-slim
FROM ${BASE}

# A base that already has the packages needs no network.
ARG PACKAGES="git procps python3 python3-pytest"
RUN dpkg -s ${PACKAGES} >/dev/null 2>&1 \
    || (apt-get update && apt-get install -y --no-install-recommends ${PACKAGES} && rm -rf /var/lib/apt/lists/*)
RUN ln -sf python3 /usr/bin/python

WORKDIR /workspace
