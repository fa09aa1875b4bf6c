victim: ../../fixtures/reacher_robust/victim.yaml
episodes: {min: 32, max: 128}
worst_return: 0
requirements:
  - check: nauc
    attack: [pgd, persistent, noise]
    objective: [policy, value, critic, latent, dynamics, rollout]
    budgets: [0, 4/255, 8/255]
    temporal:
      [full, first_half, second_half, sparse, random, strategic, {name: window, length: 10}]
    min: 0.8
