ARG BASE_IMAGE=python:3.15-slim

# Only the wheel is copied from this stage, so no other file of the checkout can reach the image.
FROM ${BASE_IMAGE} AS wheel
COPY . /source
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /dist /source

FROM ${BASE_IMAGE}
# The dependencies have a separate layer, which stays cached when the code changes.
COPY pyproject.toml /tmp/
RUN python -c "import tomllib; print(*tomllib.load(open('/tmp/pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" \
    | pip install --no-cache-dir --requirement /dev/stdin
COPY --from=wheel /dist /tmp/dist
RUN pip install --no-cache-dir --no-deps /tmp/dist/*.whl \
    && rm -r /tmp/dist /tmp/pyproject.toml \
    && install -d -o 10001 -g 10001 /swarm

ENV HOME=/tmp PYTHONUNBUFFERED=1
USER 10001:10001
WORKDIR /swarm
ENTRYPOINT ["swarmsbl"]
CMD ["--help"]
