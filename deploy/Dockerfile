# From the repository's root: docker build --file deploy/Dockerfile --build-arg DEVICE=cuda --tag baton:cuda .
ARG BASE=python:3.11-slim
ARG DEVICE=cpu

FROM ${BASE} AS build
# Where torch comes from, if not from pip's own index, whose build for Linux brings gigabytes of CUDA libraries.
ARG EXTRA_INDEX_URL=
ARG EXTRAS=video
ARG DEVICE
COPY . /source
RUN if [ "$DEVICE" = cuda ]; then EXTRAS="torch${EXTRAS:+,$EXTRAS}"; fi \
    && python -m venv /opt/baton \
    && /opt/baton/bin/pip install --no-cache-dir --constraint /source/constraints.txt \
        ${EXTRA_INDEX_URL:+--extra-index-url "$EXTRA_INDEX_URL"} "/source${EXTRAS:+[$EXTRAS]}"

# As process 1, Baton would ignore a SIGTERM that came while it was loading.
FROM ${BASE} AS cpu
RUN apt-get update && apt-get install --yes --no-install-recommends tini && rm -r /var/lib/apt/lists/*
COPY --from=build /opt/baton /opt/baton

# Triton compiles a launcher at run time, with gcc and the base's Python.h. The driver comes from the host.
FROM cpu AS cuda
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -r /var/lib/apt/lists/*
RUN /opt/baton/bin/python -c "import torch; assert torch.version.cuda, 'this torch has no CUDA; see EXTRA_INDEX_URL'"

FROM ${DEVICE}
RUN groupadd --gid 10001 baton && useradd --uid 10001 --gid 10001 --create-home baton
USER 10001:10001
ENV PATH=/opt/baton/bin:$PATH HOME=/home/baton
WORKDIR /home/baton
EXPOSE 8000
ENTRYPOINT ["tini", "--", "baton"]
CMD ["serve", "--host=0.0.0.0"]
