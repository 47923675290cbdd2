# Untested: pbs, sge, lsf, oar, moab and htcondor are handed to dask-jobqueue as they are.
kind: pbs
workers: 16
device: cpu
options: # of dask_jobqueue.PBSCluster
  queue: workq
  cores: 8
  memory: 16GB
  walltime: "01:00:00"
