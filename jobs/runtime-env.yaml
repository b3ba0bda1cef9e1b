# For `ray job submit --runtime-env jobs/runtime-env.yaml --working-dir . -- python jobs/train.py JOB.yaml`.
# The cluster has the dependencies already; raydet itself travels in the working directory.
# A leading / keeps a pattern to the top folder, so that a package such as data/datasets/ is still uploaded.
excludes: [.git, .env, .bootstrap, /runs, /datasets, /predictions, /wandb, "*.pth", "**/lib*/python*/site-packages"]
env_vars:
  PYTHONUNBUFFERED: "1"
