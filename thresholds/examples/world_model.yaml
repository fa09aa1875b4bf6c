# Every objective under four schedules, and the pixel defenses under both attackers, for a Dreamer
# that acts from pixels. Change the next line to name your own run folder and its format.
victim: {format: r2dreamer, checkpoint: ../../runs/my_run}
episodes: {min: 16, max: 64}
x-attack: &attack {attack: persistent, budget: 4/255}
x-defended: &defended {<<: *attack, check: defense_recovery, objective: policy, min: 0.5}
requirements:
  - <<: *attack
    check: retention
    objective: [policy, value, critic, latent, dynamics, rollout]
    temporal: [full, first_half, second_half, sparse]
    min: 0.7
  - {<<: *defended, defense: blur}
  - {<<: *defended, defense: blur, attacker: oblivious}
  - {<<: *defended, defense: spatial_median}
  - {<<: *defended, defense: spatial_median, attacker: oblivious}
  - {<<: *defended, defense: jpeg}
  - {<<: *defended, defense: jpeg, attacker: oblivious}
  - {<<: *defended, defense: random_shift}
  - {<<: *defended, defense: random_shift, attacker: oblivious}
