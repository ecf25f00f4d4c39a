# Double DQN on Acrobot-v1.
# Needs: nothing more
# Reaches: -100, within 200,000 steps
extends: dqn
env:
  id: Acrobot-v1
agent:
  reward_scale: 1
  loss: squared
  epsilon: ladder
learner:
  lr: 1e-3
eval:
  episodes: 32
stop:
  score: -85
