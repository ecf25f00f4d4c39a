# distrl, for every node of a cluster. From the repository's root:
#
#     docker build --file cluster/Dockerfile --tag distrl .
#
# torch's wheel brings CUDA with it, so the same image serves nodes with and without a GPU.
FROM python:3.11-slim

# An init reaps what Ray's killed processes leave. KubeRay's probes use wget. With `ray up`, the
# head sets its workers up over ssh and rsync, and `ray exec --tmux` needs tmux.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends openssh-client rsync tini tmux wget \
    && rm -rf /var/lib/apt/lists/*

# GKE mounts the GPU's driver here. Elsewhere the container runtime adds it.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin

# Box2D has no wheel for arm64, so there pass --build-arg EXTRAS=atari,cluster.
ARG EXTRAS=atari,box2d,cluster
WORKDIR /opt/distrl
COPY pyproject.toml requirements.lock README.md ./
COPY configs configs
COPY distrl distrl
RUN pip install --no-cache-dir --constraint requirements.lock ".[$EXTRAS]" \
    && python -P -m distrl.precompile

WORKDIR /work
ENTRYPOINT ["tini", "--"]
CMD ["distrl", "--help"]
