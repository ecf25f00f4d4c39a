# distrl, for every node of a cluster. From the repository's root:
#
#     docker build --file cluster/Dockerfile --tag distrl .
#
# torch's wheel brings CUDA with it, so the same image serves nodes with and without a GPU.
FROM python:3.11-slim

# An init reaps what Ray's killed processes leave. KubeRay's probes use wget, and `ray up` rsync.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends rsync tini wget \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/distrl
COPY pyproject.toml requirements.lock README.md ./
COPY configs configs
COPY distrl distrl
RUN pip install --no-cache-dir --constraint requirements.lock '.[atari,box2d,cluster]' \
    && python -P -m distrl.precompile

WORKDIR /work
ENTRYPOINT ["tini", "--"]
CMD ["distrl", "--help"]
