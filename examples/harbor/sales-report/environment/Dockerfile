FROM debian:trixie-slim

ENV SALES=/data/sales.csv
COPY sales.csv /data/
RUN useradd --create-home analyst && install -d -o analyst /report

USER analyst
WORKDIR /report
