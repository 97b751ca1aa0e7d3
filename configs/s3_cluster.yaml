# A pre-emptible DDP job with a step loop, saving straight to S3. Use it with:
#   CheckpointManager.from_config("configs/s3_cluster.yaml", model=model, optimizer=optimizer)

directory: s3://my-bucket/runs/run-7

# Training waits only for a copy in host memory, which rank 0 must have room for.
async_save: true

# A crash costs at most about a quarter of an hour.
every:
  minutes: 15

keep:
  last: 3
  every: 10000  # and one for each 10,000 steps, for good

# On SIGTERM every rank saves the same step, and should_stop becomes true.
stop_signals: [SIGTERM]

# Seconds to wait for a rank that does not arrive.
timeout: 900

# Credentials come from AWS's usual chain. For another S3 store, name it here:
# storage_options:
#   endpoint_url: https://s3.example.com
#   profile: training
