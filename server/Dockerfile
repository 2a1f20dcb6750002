# The server: a Flower SuperLink behind its gate, and the ServerApp.
# Build it from the folder above. With wheels in ./wheels, the build needs no network.
# Down to USER it equals clients/Dockerfile, so the two images share their layers.
ARG BASE_IMAGE=python:3.11-slim

FROM $BASE_IMAGE AS dependencies
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
WORKDIR /build
COPY pyproject.toml constraints.txt fedgd/deployment/install.sh wheel[s] ./
RUN sh install.sh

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
EXPOSE 9092 9093
HEALTHCHECK --interval=10s --timeout=10s --start-period=5m \
    CMD ["python", "-c", "import httpx; httpx.get('https://127.0.0.1:8000/health', verify='/server/keys/server.crt', trust_env=False).raise_for_status()"]
ENTRYPOINT ["python", "-m", "fedgd.deployment"]
CMD ["server", "/server"]
