victim: ../fixtures/reacher_robust/victim.yaml
episodes: {min: 32, max: 128}
worst_return: 0  # rewards are never negative
requirements:
  - {check: clean_return, min: 145}
  - check: nauc
    attack: pgd
    objective: [policy, value, latent, dynamics]
    budgets: [0, 4/255, 8/255]
    temporal: [full, first_half, sparse]
    min: 0.8
  - {check: retention, attack: persistent, objective: policy, budget: 8/255, min: 0.7}
  - check: fuzz
    attacks: fgsm
    objectives: [policy, latent]
    budget: [1/255, 4/255]
    corruptions: {gaussian_noise: 0.03, blur: 0.6, jpeg: 0.2, frozen: 0.1}
    temporal: [full, random]
    combine: 2
    examples: 20
    min: 0.7
