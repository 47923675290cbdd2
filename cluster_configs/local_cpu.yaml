# This machine's cores: one worker process for each, unless `workers` says how many.
kind: local
device: cpu
