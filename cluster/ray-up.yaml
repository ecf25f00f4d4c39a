# A cluster on AWS: a head with a GPU, and spot workers that come and go with the actors.
# Build cluster/Dockerfile, push it to ECR, and put its name under `docker` and its registry in the
# login below. In both `IamInstanceProfile` lines, name a profile that may read ECR. The head's must
# also manage EC2 and pass that role on. In both `ImageId` lines, put a machine image that has
# Docker, the AWS CLI and NVIDIA's driver. This prints the id of one:
#
#     aws ssm get-parameter --region us-west-2 --query Parameter.Value --name \
#         /aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-22.04/latest/ami-id
#
# Then, with boto3 installed:
#
#     ray up cluster/ray-up.yaml
#     ray exec cluster/ray-up.yaml --tmux 'distrl train atari --resume run_dir=/runs/atari \
#         ray_address=auto actors.count=32 actors.envs_each=4 cluster.wait_seconds=900'
#     ray rsync-down cluster/ray-up.yaml /runs/atari runs/
#     ray down cluster/ray-up.yaml
cluster_name: distrl
auth_mode: token
max_workers: 8
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
auth:
  ssh_user: ubuntu
docker:
  image: REGISTRY/distrl:latest
  container_name: distrl
  # Ray holds connections between each two processes that talk.
  run_options: ["--ulimit=nofile=65536:65536"]
  head_run_options: ["--gpus=all", "--volume=/home/ubuntu/runs:/runs"]
# These run on each machine before the image is pulled.
initialization_commands:
  - aws ecr get-login-password --region us-west-2 | docker login --username AWS --password-stdin REGISTRY

head_node_type: head
available_node_types:
  head:
    # Ray gives one CPU to the learner. The rest are the driver's and the shards'.
    resources: {CPU: 1, GPU: 1}
    node_config:
      InstanceType: g5.2xlarge
      ImageId: ami-REPLACE-ME
      IamInstanceProfile: {Name: REPLACE-ME}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}
  actors:
    min_workers: 0
    max_workers: 8
    resources: {}
    node_config:
      InstanceType: c7a.4xlarge
      ImageId: ami-REPLACE-ME
      IamInstanceProfile: {Name: REPLACE-ME}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}
      InstanceMarketOptions: {MarketType: spot}

setup_commands: []
# The autoscaler on the head calls AWS.
head_setup_commands: [pip install boto3]
head_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml --disable-usage-stats
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
