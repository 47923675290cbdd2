# Four SLURM jobs of eight workers each. Change the queue to one of yours.
kind: slurm
workers: 32
device: cpu
options: # of dask_jobqueue.SLURMCluster
  queue: compute
  cores: 8 # in each job; each core is a worker
  memory: 16GB # for each job
  walltime: "01:00:00" # a job that reaches it is replaced
