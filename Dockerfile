# For KubeRay, or any cluster that runs containers. It has never been built.
FROM debian:bookworm-slim

RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates make python3-venv wget \
    && rm -rf /var/lib/apt/lists/*

# The build machine needs no GPU. `--build-arg CUDA_VERSION=` makes an image for CPUs.
ARG CUDA_VERSION=12.9
WORKDIR /opt/raydet
COPY . .
RUN CONDA_OVERRIDE_CUDA=$CUDA_VERSION make env && rm -rf .bootstrap /root/.cache

# KubeRay starts Ray in a login shell, which resets PATH.
RUN echo 'export PATH=/opt/raydet/.env/bin:$PATH:/usr/local/nvidia/bin' > /etc/profile.d/raydet.sh
# GKE mounts the driver under /usr/local/nvidia, and leaves it to the image to look there.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64
ENV PATH=/opt/raydet/.env/bin:$PATH:/usr/local/nvidia/bin NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
