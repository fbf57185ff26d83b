# Build from the root of the checkout: docker build --file deploy/Dockerfile --tag berth .
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
WORKDIR /src
COPY LICENSE README.md constraints.txt pyproject.toml ./
COPY cluster cluster
COPY workers workers
# Wheels only: the base has no compiler. py-rattler only downloads the sandbox's servers.
RUN python -m venv --without-pip /opt/berth \
 && python -m pip --python /opt/berth/bin/python install --no-cache-dir --only-binary :all: \
      --constraint constraints.txt . \
 && python -m pip --python /opt/berth/bin/python uninstall --yes py-rattler \
 && cp constraints.txt /opt/berth/
# Never imported: the libraries' own tests, and the generated half of Kubernetes' asyncio client.
RUN cd /opt/berth/lib/python*/site-packages \
 && find . -type d -name tests -prune -exec rm -r {} + \
 && rm -rf kubernetes/aio/client/api kubernetes/aio/client/models/v*.py \
      kubernetes/aio/client/models/__pycache__/v*.pyc

FROM ${BASE}
LABEL org.opencontainers.image.title="Berth" \
      org.opencontainers.image.description="A highly available Kubernetes scheduler" \
      org.opencontainers.image.licenses="Apache-2.0"
COPY --from=build /opt/berth /opt/berth
ENV PATH=/opt/berth/bin:$PATH PYTHONUNBUFFERED=1
# Numeric, so that the kubelet can verify runAsNonRoot.
USER 65532:65532
ENTRYPOINT ["berth"]
CMD ["--help"]
