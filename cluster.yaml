# For Ray's cluster launcher on AWS: `ray up cluster.yaml`. It passes Ray's schema, and has never been run on a cloud.
# Edit the values marked CHANGE. docs/guides/multi-node.md has the rest.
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
  ~/drain_on_spot_notice.py: tools/drain_on_spot_notice.py
  ~/.ray/auth_token: ~/.ray/auth_token  # from `ray get-auth-token --generate`

# The nodes get only Ray. Each job brings raydet and all else, by the file that `raydet runtime-env` writes.
# CHANGE the versions of Python and Ray to those that it names.
setup_commands:
  - sudo apt-get update -qq && sudo apt-get install -y -qq python3.12-venv
  - test -d ~/ray-env || python3.12 -m venv ~/ray-env
  - ~/ray-env/bin/pip install --quiet 'ray[default]==2.61.0' boto3  # the head's autoscaler starts nodes with boto3
  - grep -q ray-env ~/.bashrc || echo 'export PATH=~/ray-env/bin:$PATH RAY_AUTH_MODE=token' >> ~/.bashrc

head_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --head --port=6379 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
  # Turns AWS's two-minute spot notice into a drain, on which a run saves and moves.
  - setsid nohup python ~/drain_on_spot_notice.py $RAY_HEAD_IP:6379 > /tmp/spot-notice.log 2>&1 &
