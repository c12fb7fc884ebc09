FROM python:3.12-slim

# Kernels are compiled for the CPU that builds the image. On another kind, the first run compiles them again.
ENV VIRTUAL_ENV=/opt/corpusmill
ENV PATH=$VIRTUAL_ENV/bin:$PATH \
    NUMBA_CACHE_DIR=$VIRTUAL_ENV/kernels \
    PIP_NO_CACHE_DIR=1 \
    PIP_DISABLE_PIP_VERSION_CHECK=1
ARG EXTRAS=hf,tiktoken,dask,s3,http,web

# corpusmill/ holds links to the three folders beside it, so all four keep their places.
COPY pyproject.toml README.md LICENSE /opt/source/
COPY corpusmill /opt/source/corpusmill
COPY flows /opt/source/flows
COPY tasks /opt/source/tasks
COPY settings /opt/source/settings
COPY examples /opt/examples

RUN python -m venv $VIRTUAL_ENV
RUN pip install "/opt/source[$EXTRAS]"
# Open to all, since Numba uses only a cache that it can write to, and `--user` may name anyone.
RUN python -m corpusmill.warm && chmod -R a+rwX $NUMBA_CACHE_DIR

RUN useradd --uid 1000 --create-home corpusmill && install -d -o corpusmill /data /data/out /data/dask
USER 1000
WORKDIR /data
ENTRYPOINT ["corpusmill"]
CMD ["--help"]
