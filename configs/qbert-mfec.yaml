# MFEC on Q*bert without sticky actions, as in its paper.
# Needs: the atari extra
# Reaches: 2,400 in 500,000 steps, in its one run
extends: mfec
env:
  id: QbertNoFrameskip-v4
  frame_stack: 1
agent:
  reward_scale: 1
  gamma: 1
  epsilon: 0.005
actors:
  envs_total: 8
eval:
  every_steps: 100_000
stop:
  steps: 500_000
