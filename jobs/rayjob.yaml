# A KubeRay job: `kubectl apply -f jobs/rayjob.yaml`, with the image of the Dockerfile. It has never been run.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: raydet-lvis
spec:
  # KubeRay's autoscaler does not tell a job its node types, so the workers' size is given here.
  entrypoint: >-
    raydet train /opt/raydet/jobs/lvis-sweep.yaml storage=s3://my-bucket/runs
    scaling.autoscaling=true scaling.gpus_per_worker=1 scaling.cpus_per_worker=8
  shutdownAfterJobFinishes: true
  backoffLimit: 3  # if the head is lost, the same command resumes on a new cluster
  rayClusterSpec:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
      template:
        spec:
          containers:
            - name: head
              image: my-images/raydet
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
                image: my-images/raydet
                envFrom: *secrets
                resources:
                  limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "1"}
