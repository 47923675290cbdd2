# This machine's GPUs: one worker for each that CUDA_VISIBLE_DEVICES allows.
kind: local
device: gpu
