# A KubeRay job on Ray's own images: `kubectl apply -f jobs/rayjob.yaml`. It has never been run on Kubernetes.
# First run `raydet runtime-env` in your project. Then zip what the job needs, with the project's folder at the top,
# and put the zip where `working_dir` says: zip -r project.zip project/job.yaml project/raydet-wheels project/YOUR_CODE
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: raydet-lvis
spec:
  # The other modes put the runtime env on a bash command line, where ${...} in the wheels' paths would become empty.
  submissionMode: HTTPMode
  # KubeRay's autoscaler does not tell a job its node types, so the workers' number and size are given here.
  entrypoint: >-
    raydet train job.yaml storage=s3://my-bucket/runs
    'scaling.workers=[1,8]' scaling.autoscaling=true scaling.gpus_per_worker=1 scaling.cpus_per_worker=8
  # Copy `pip` from your runtime-env.yaml. It has the wheels' real folder, and the versions of all else.
  runtimeEnvYAML: |
    working_dir: s3://my-bucket/project.zip
    pip:
      packages:
        - ${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}/raydet-wheels/CHANGE/raydet-0.4.0+CHANGE-py3-none-any.whl
        - ${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}/raydet-wheels/CHANGE/detectron2-0.6-py3-none-any.whl
    config: {setup_timeout_seconds: 3600}
  shutdownAfterJobFinishes: true
  backoffLimit: 3  # if the head is lost, the same command resumes on a new cluster
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}  # Ray 2.61 starts no head without a token. This needs KubeRay 1.6 or later.
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
      template:
        spec:
          containers:
            - name: head
              image: rayproject/ray:2.61.0-py312
              envFrom: &secrets [{secretRef: {name: raydet}}]  # the bucket's keys, and WANDB_API_KEY
              resources:
                limits: {cpu: "4", memory: 24Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: rayproject/ray:2.61.0-py312-gpu
                envFrom: *secrets
                resources:
                  limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "1"}
