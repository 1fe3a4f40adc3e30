# From the top of the checkout: docker build --file configs/Dockerfile --tag flag-relay .

FROM python:3.14-slim AS build
WORKDIR /source
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY relay relay
RUN python -m venv /opt/relay \
    && /opt/relay/bin/pip install --no-cache-dir --constraint constraints.txt '.[zookeeper]'

FROM python:3.14-slim
COPY --from=build /opt/relay /opt/relay
RUN install --directory --owner 10001 --group 10001 --mode 0700 /var/lib/relay
USER 10001:10001
# No RELAY_* is set here, since it would beat a settings file: one that keeps an open node on
# loopback, for instance. To publish the port, give --listen 0.0.0.0.
ENV PATH=/opt/relay/bin:$PATH XDG_STATE_HOME=/var/lib
VOLUME /var/lib/relay
EXPOSE 8015
ENTRYPOINT ["relay"]
CMD ["serve"]
