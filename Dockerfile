FROM python:3.11-slim-bookworm
WORKDIR /source
COPY pyproject.toml constraints.txt README.md ./
COPY migrations migrations
COPY rollout rollout
COPY workflows workflows
RUN pip install --no-cache-dir -c constraints.txt '.[api,postgres,ssh,kubernetes]' \
    && useradd --system rollout && install -d -o rollout /var/lib/rollout
USER rollout
ENV ROLLOUT_HOME=/var/lib/rollout
WORKDIR /var/lib/rollout
ENTRYPOINT ["rollout"]
