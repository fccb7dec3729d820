# From the top of the checkout, after `make dist`:
#
#   docker build --file deploy/container/Dockerfile --build-context dist=target/dist --tag hotbed deploy/container
FROM debian:trixie-slim

COPY --from=dist hotbed_*_amd64.deb /tmp/
RUN apt-get update \
    && apt-get install --yes --no-install-recommends /tmp/hotbed_*_amd64.deb curl qemu-system-x86 tini \
    && rm -r /tmp/*.deb /var/lib/apt/lists
COPY entrypoint /usr/local/bin/

VOLUME /var/lib/hotbed
EXPOSE 8080
ENTRYPOINT ["entrypoint"]
CMD ["up", "--listen", "0.0.0.0:8080"]
