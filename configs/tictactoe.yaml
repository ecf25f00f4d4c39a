# Self-play on PettingZoo's tic-tac-toe.
# Needs: the pettingzoo extra
# Reaches: a policy whose likeliest moves never lose
extends: self-play
env:
  id: pettingzoo.classic.tictactoe_v3:env
stop:
  steps: 600_000
