# Build in the checkout's top folder:  docker build -f deploy/Dockerfile -t baton .
# Torch's wheel brings CUDA's libraries, so the host needs only the driver and NVIDIA's container toolkit.
FROM python:3.12-slim

# Triton compiles its launchers with gcc. KubeRay's probes call wget.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev wget && rm -rf /var/lib/apt/lists/*

COPY . /opt/baton
RUN pip install --no-cache-dir --constraint /opt/baton/constraints.txt /opt/baton 'ray[default]'

RUN useradd --create-home --uid 1000 baton && install -d -o baton /home/baton/.cache
USER 1000
WORKDIR /home/baton
ENV HOME=/home/baton NVIDIA_DRIVER_CAPABILITIES=compute,utility

EXPOSE 8000
ENTRYPOINT ["baton"]
CMD ["serve", "HuggingFaceTB/SmolLM2-135M-Instruct", "--host", "0.0.0.0"]
