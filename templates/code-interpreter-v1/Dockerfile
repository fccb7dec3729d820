# The template of E2B's code interpreter SDKs. docs/code-interpreter.md describes it.
FROM e2bdev/base

# The user owns the packages, so a sandbox can upgrade them, and Python byte-compiles only what is imported.
USER user

ARG PIP_INDEX_URL=https://pypi.org/simple
ARG PIP_TRUSTED_HOST
ARG HTTPS_PROXY

# uv installs many times faster than pip does.
RUN pip install --no-cache-dir --no-compile --disable-pip-version-check uv==0.13.15

COPY --chown=user:user requirements.txt /opt/code-interpreter/
RUN uv pip install --system --no-cache --system-certs --default-index "$PIP_INDEX_URL" \
    --no-deps --requirements /opt/code-interpreter/requirements.txt

# More packages, separated by spaces.
ARG EXTRA_PACKAGES
RUN set -f; [ -z "$EXTRA_PACKAGES" ] || uv pip install --system --no-cache --system-certs --default-index "$PIP_INDEX_URL" \
    --constraints /opt/code-interpreter/requirements.txt $EXTRA_PACKAGES

COPY --chown=user:user server /opt/code-interpreter
WORKDIR /home/user
