# The image for `shardwise manifest`: docker build -t shardwise .
# PyTorch's wheel brings CUDA's libraries, and the host its driver.
FROM python:3.12-slim

# Inductor, Triton and Shardwise build their kernels with g++. NCCL reaches RDMA devices through ibverbs.
RUN apt-get update && apt-get install -y --no-install-recommends g++ libc6-dev libibverbs1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*

# GKE mounts the driver here, and does not tell the loader.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64 \
    PATH=$PATH:/usr/local/nvidia/bin

WORKDIR /opt/shardwise
COPY constraints.txt ".[serve]"
RUN pip install --no-cache-dir -c constraints.txt torch transformers peft
COPY pyproject.toml README.md LICENSE ./
COPY src src
RUN pip install --no-cache-dir -c constraints.txt ".[serve]"

RUN useradd --create-home --uid 1000 shardwise
USER 1000
WORKDIR /home/shardwise
CMD ["shardwise", "--help"]
