FROM python:3.11-slim AS build
RUN pip install --no-cache-dir uv
ENV UV_PROJECT_ENVIRONMENT=/opt/ketlab UV_COMPILE_BYTECODE=1 UV_LINK_MODE=copy UV_PYTHON_DOWNLOADS=never
WORKDIR /source
# Dependencies first, so that a change to the source does not install them again.
COPY pyproject.toml uv.lock ./
RUN uv sync --locked --no-default-groups --no-install-project
COPY README.md LICENSE ./
COPY src src
RUN uv sync --locked --no-default-groups --no-editable

FROM python:3.11-slim
RUN useradd --system --uid 10001 --home-dir /var/lib/ketlab ketlab \
    && install -d -m 700 -o ketlab /var/lib/ketlab /var/cache/ketlab
COPY --from=build /opt/ketlab /opt/ketlab
# Kernels are compiled for the processor that runs them, so that waits for the first start.
ENV PATH=/opt/ketlab/bin:$PATH \
    KETLAB_CACHE_DIR=/var/cache/ketlab \
    KETLAB_STATE_DIR=/var/lib/ketlab \
    TIANYAN_DATABASE_PATH=/var/lib/ketlab/tenants.sqlite3 \
    TIANYAN_MCP_HOST=0.0.0.0 \
    TIANYAN_MCP_PORT=8105 \
    TIANYAN_MCP_ALLOWED_HOSTS=127.0.0.1,localhost,::1
USER 10001
VOLUME /var/lib/ketlab /var/cache/ketlab
EXPOSE 8105
HEALTHCHECK --start-period=20s CMD ["python", "-c", "import http.client as h, os; c = h.HTTPConnection('127.0.0.1', int(os.environ['TIANYAN_MCP_PORT']), timeout=5); c.request('GET', '/healthz'); assert c.getresponse().status == 200"]
ENTRYPOINT ["ketlab"]
CMD ["--transport", "http"]
