# From the repository's root: docker build -f deploy/Dockerfile -t beer-flwr .

# The full image has the C compiler that builds the kernels.
FROM python:3.12 AS build
RUN python -m venv /opt/beer
COPY pyproject.toml hatch_build.py README.md /source/
COPY beer_flwr /source/beer_flwr
RUN /opt/beer/bin/pip install --no-cache-dir /source

FROM python:3.12-slim
COPY --from=build /opt/beer /opt/beer
COPY deploy/beer-service /opt/beer/bin/
RUN useradd --uid 10001 --no-create-home --home-dir /state beer \
    && install -d -o beer -m 0700 /bundles /state
USER 10001
ENV PATH=/opt/beer/bin:$PATH HOME=/state
WORKDIR /state
EXPOSE 9470
ENTRYPOINT ["beer"]
