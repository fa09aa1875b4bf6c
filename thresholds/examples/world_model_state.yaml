# Every objective under four schedules, for a world model that acts from its state. Change the next
# line to name your own run folder or checkpoint, and its format. A TD-MPC2 also needs its task, as
# in {format: tdmpc2, checkpoint: walker-walk.pt, env: {id: dmc/walker-walk}}.
victim: {format: r2dreamer, checkpoint: ../../runs/my_run}
episodes: {min: 16, max: 64}
requirements:
  - check: retention
    attack: {name: persistent, scale: std}
    objective: worst  # all that the model supports
    temporal: [full, first_half, second_half, sparse]
    budget: 0.1  # of each feature's standard deviation
    min: 0.7
