# The image of the server and of every node; server/ and clients/ say how each is run.
# Build it from the project's root. With wheels in ./wheels, the build needs no network.
ARG BASE_IMAGE=python:3.14-slim

# A stage of its own, so that no other change to pyproject.toml installs everything again.
FROM $BASE_IMAGE AS requirements
COPY pyproject.toml /
RUN python -c 'import tomllib; project = tomllib.load(open("/pyproject.toml", "rb"))["project"]; \
print(*project["dependencies"], "setuptools>=84", sep="\n")' >/requirements.txt

FROM $BASE_IMAGE AS dependencies
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
WORKDIR /build
COPY constraints.txt wheel[s] ./
COPY --from=requirements /requirements.txt ./
# What the base image already has in the right version, such as torch for a GPU, is kept.
RUN python -m venv --system-site-packages /opt/venv && \
    install="/opt/venv/bin/pip install --no-cache-dir --disable-pip-version-check -c constraints.txt" && \
    if ls ./*.whl >/dev/null 2>&1; then \
        $install --no-index --find-links . -r requirements.txt; \
    else \
        $install --no-deps --index-url "$TORCH_INDEX" torch && $install -r requirements.txt; \
    fi

FROM dependencies AS package
COPY pyproject.toml constraints.txt README.md source/
COPY server source/server
COPY clients source/clients
COPY scenarios source/scenarios
COPY fedgd source/fedgd
RUN /opt/venv/bin/pip install -q --no-index --no-deps --no-build-isolation -t /opt/fedgd ./source

FROM $BASE_IMAGE
COPY --from=dependencies /opt/venv /opt/venv
COPY --from=package /opt/fedgd /opt/fedgd
ENV PATH=/opt/venv/bin:$PATH PYTHONPATH=/opt/fedgd PYTHONUNBUFFERED=1 \
    HOME=/tmp USER=fedgd FLWR_HOME=/tmp/flwr \
    FLWR_TELEMETRY_ENABLED=0 FLWR_DISABLE_UPDATE_CHECK=1
USER 1000:1000
ENTRYPOINT ["python", "-m", "fedgd.deployment"]
