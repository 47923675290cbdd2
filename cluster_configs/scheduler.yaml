# A Dask scheduler that is already running, as on Kubernetes or with dask-cuda.
# Its workers need this version of fieldfit, and the data and the store at the same paths.
kind: scheduler
device: auto
options: # of distributed.Client
  address: tcp://127.0.0.1:8786
  # security: {tls_ca_file: ca.pem, tls_client_cert: client.pem, tls_client_key: client.key}
