# uctk for an NVIDIA T4. The CUDA and TensorRT libraries come as wheels; the host needs driver 580+.
FROM python:3.12-slim

# `train` adds the PyTorch baselines of `uctk bench`. For scoring alone, `tensorrt` is enough.
ARG EXTRAS=tensorrt,gpu,train
COPY pyproject.toml README.md LICENSE /src/
COPY uctk /src/uctk
RUN pip install --no-cache-dir "/src[${EXTRAS}]" && rm -r /src

ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility UCTK_CACHE=/work/.uctk-cache MPLCONFIGDIR=/tmp/matplotlib
WORKDIR /work
ENTRYPOINT ["uctk"]
CMD ["doctor"]
