# A benchmark's workload: the Nature CNN on Pong, with evaluation off.
# Needs: the atari extra
# Reaches: a speed, not a score
extends: bench-mlp
env:
  id: PongNoFrameskip-v4
agent:
  reward_clip: 1
network:
  encoder: nature
  hidden: [512]
actors:
  envs_total: 8
  sync_every_steps: 256
replay:
  capacity: 20_000
  samples_per_insert: 8
learner:
  batch_size: 32
stop:
  seconds: 30
