# uctk for an NVIDIA T4. CUDA 12 and TensorRT come as wheels; the host needs driver 535 or later.
FROM python:3.12-slim

# `train` adds the PyTorch baselines of `uctk bench`. For CUDA 13, put tensorrt,gpu in place of cuda12.
ARG EXTRAS=cuda12,train
COPY pyproject.toml README.md LICENSE /src/
COPY uctk /src/uctk
RUN pip install --no-cache-dir "/src[${EXTRAS}]" && rm -r /src

ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility UCTK_CACHE=/work/.uctk-cache MPLCONFIGDIR=/tmp/matplotlib
WORKDIR /work
ENTRYPOINT ["uctk"]
CMD ["doctor"]
