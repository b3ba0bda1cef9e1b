# For Ray's cluster launcher on AWS: `ray up cluster.yaml`. It passes Ray's schema, and has never been run on a cloud.
# Edit the three values marked CHANGE. docs/clusters.md has the rest.
# The dashboard and `ray job submit` go through `ray dashboard cluster.yaml`, over SSH.
cluster_name: raydet
max_workers: 8
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-east-1
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # no worker lands here
    node_config:
      InstanceType: m6i.2xlarge
      ImageId: &image ami-00000000000000000  # CHANGE to your region's Ubuntu image with NVIDIA drivers
      IamInstanceProfile: &bucket_access {Name: raydet}  # CHANGE to a profile that may use your bucket and start nodes
      # Without a group of your own, the launcher makes one that opens SSH to everyone, whatever rules are added to it.
      # CHANGE to a group that allows port 22 from your address, and all traffic from its own members.
      SecurityGroupIds: &group [sg-00000000000000000]
      BlockDeviceMappings: &disk [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}]
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8, GPU: 1}
    node_config:
      InstanceType: g5.2xlarge
      ImageId: *image
      IamInstanceProfile: *bucket_access
      SecurityGroupIds: *group
      BlockDeviceMappings: *disk
      InstanceMarketOptions: {MarketType: spot}

file_mounts:
  ~/raydet: .
  ~/.ray/auth_token: ~/.ray/auth_token  # from `ray get-auth-token --generate`
rsync_filter: [.gitignore]
rsync_exclude: ["**/.git"]

setup_commands:
  - sudo apt-get update -qq && sudo apt-get install -y -qq make python3-venv
  # The head has no GPU, but must have the workers' builds.
  - CONDA_OVERRIDE_CUDA=12.9 make -C ~/raydet env
  - ~/raydet/.env/bin/python -m pip install --quiet boto3  # the head's autoscaler starts nodes with it
  - grep -q raydet/.env ~/.bashrc || echo 'export PATH=~/raydet/.env/bin:$PATH RAY_AUTH_MODE=token' >> ~/.bashrc

head_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --head --port=6379 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
  # Turns AWS's two-minute spot notice into a drain, on which a run saves and moves.
  - setsid nohup python ~/raydet/tools/drain_on_spot_notice.py $RAY_HEAD_IP:6379 > /tmp/spot-notice.log 2>&1 &
