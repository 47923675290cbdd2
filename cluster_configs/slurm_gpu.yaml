# Four SLURM jobs, each with one GPU and one worker. Change the queue to one of yours.
kind: slurm
workers: 4
device: gpu
options: # of dask_jobqueue.SLURMCluster
  queue: gpu
  cores: 4
  memory: 32GB
  walltime: "01:00:00"
  job_extra_directives: ["--gres=gpu:1"]
  # job_script_prologue: ["module load cuda"]
