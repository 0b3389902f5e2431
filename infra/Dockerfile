# From the repository's root:  docker build -f infra/Dockerfile -t REGISTRY/ray-eval:0.1.0 .
FROM vllm/vllm-openai:v0.32.0

# KubeRay's probes call wget, and submitted jobs call `python`.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends wget \
    && rm -rf /var/lib/apt/lists/* \
    && (command -v python || ln -s "$(command -v python3)" /usr/local/bin/python)

COPY infra/versions.txt /opt/ray-eval/
RUN python3 -m pip install --no-cache-dir --requirement /opt/ray-eval/versions.txt

COPY pyproject.toml README.md /opt/ray-eval/
COPY ray_eval /opt/ray-eval/ray_eval
RUN python3 -m pip install --no-cache-dir /opt/ray-eval

ENV RAY_USAGE_STATS_ENABLED=0 VLLM_NO_USAGE_STATS=1 HF_HUB_DISABLE_TELEMETRY=1

# The base image starts an API server.
ENTRYPOINT []
CMD ["ray-eval", "--help"]
